#include "rules/neighbours.h"

#include <climits>
#include <cstring>

namespace ssd::rules {
namespace {

bool is_node(const Tensor & node, int op, int n_source, int n_param) {
    return node.op == op && node.type == host::F32 && has_only(node, n_source, n_param);
}

std::optional<Activations> gate_of(const Tensor & glu) {
    const bool is_split = glu.src[1] != nullptr, is_swapped = glu.op_params[1] != 0;
    std::optional<Activations> a = rows_as_activations(*glu.src[0]);
    const std::optional<Activations> other = rows_as_activations(*glu.src[is_split]);
    if (!a || !other || (is_split && is_swapped) || glu.ne[0] % 4 != 0) {
        return std::nullopt;
    }
    a->n_column = int(glu.ne[0]);
    a->function = Activations::SWIGLU;
    a->factor = other->data + (is_split || is_swapped ? 0 : a->n_column);
    a->factor_stride = other->stride;
    a->data += is_swapped ? a->n_column : 0;
    return a;
}

// `last` reads `first`, and nothing else does.
std::optional<Activations> function_of_two(const host::Vocabulary & words, const Tensor & first, const Tensor & last) {
    std::optional<Activations> a = first.src[0] ? rows_as_activations(*first.src[0]) : std::nullopt;
    if (a && is_node(first, words.unary, 1, 1) && first.op_params[0] == words.relu && is_node(last, words.sqr, 1, 0)) {
        a->function = Activations::SQUARED_RELU;
        return a;
    }
    if (a && is_node(first, words.rms_norm, 1, 1) && is_node(last, words.mul, 2, 0) &&
        is_dense(*last.src[1], {a->n_column, 1, 1, 1}) && is_aligned(last.src[1]->data, 16)) {
        a->function = Activations::NORM;
        a->factor = floats(*last.src[1]);
        a->norm_length = a->n_column;
        std::memcpy(&a->epsilon, first.op_params, sizeof a->epsilon);
        return a;
    }
    return std::nullopt;
}

} // namespace

std::optional<Activations> rows_as_activations(const Tensor & t) {
    const int64_t n_token = t.ne[1] * t.ne[2] * t.ne[3];
    const int64_t stride = stride_of(t, t.ne[1] > 1 ? 1 : t.ne[2] > 1 ? 2 : 3);
    if (!has_layout(t, sizes_of(t), {1, stride, stride * t.ne[1], stride * t.ne[1] * t.ne[2]}) ||
        !is_aligned(t.data, 16) || stride % 4 != 0 || n_token > INT_MAX / 2 || t.ne[0] > INT_MAX) {
        return std::nullopt;
    }
    return Activations{floats(t), stride, int(n_token), int(t.ne[0]), Activations::PLAIN, nullptr, 0, 0, 0};
}

bool reads(const Activations & a, const Range & range) {
    const auto overlaps = [&](const float * rows, int64_t stride) {
        return rows && range.overlaps({reinterpret_cast<const char *>(rows),
                                       reinterpret_cast<const char *>(rows + (a.n_token - 1) * stride + a.n_column)});
    };
    return overlaps(a.data, a.stride) || overlaps(a.factor, a.factor_stride);
}

std::optional<FunctionBefore> function_before(const Nodes & nodes, int position) {
    const Tensor & input = *nodes[position].src[1];
    const int at_last = nodes.previous_work(position);
    if (at_last < 0 || &nodes[at_last] != &nodes.base(input) || !is_reshape_of(input, nodes[at_last]) ||
        nodes[at_last].ne[0] != input.ne[0]) {
        return std::nullopt;
    }
    const Tensor & last = nodes[at_last];
    if (is_node(last, nodes.words.glu, last.src[1] ? 2 : 1, 2) && last.op_params[0] == nodes.words.swiglu) {
        const std::optional<Activations> gate = gate_of(last);
        return gate ? std::optional(FunctionBefore{*gate, {at_last}}) : std::nullopt;
    }
    const int at_first = nodes.previous_work(at_last);
    if (at_first < 0 || last.src[0] != &nodes[at_first] || !nodes.is_private(nodes[at_first], {&last})) {
        return std::nullopt;
    }
    const std::optional<Activations> function = function_of_two(nodes.words, nodes[at_first], last);
    return function ? std::optional(FunctionBefore{*function, {at_first, at_last}}) : std::nullopt;
}

std::vector<int> fold_nodes_after(const Nodes & nodes, int position, const Activations * still_read,
                                  Product & product) {
    const Tensor & raw = nodes[position];
    std::vector<int> folded;

    // The next node's other operand, where that node is an `op` of the result so far and can take over as the output.
    const auto operand_of_next = [&](int op) -> const Tensor * {
        const int from = folded.empty() ? position : folded.back(), next = nodes.next_work(from);
        if (next < 0 || !is_node(nodes[next], op, 2, 0)) {
            return nullptr;
        }
        const Tensor &node = nodes[next], &result = nodes[from];
        const int own = &nodes.base(*node.src[0]) == &result ? 0 : 1;
        const Tensor & other = *node.src[1 - own];
        const Range out = nodes.range(node);
        const bool fits = &nodes.base(*node.src[own]) == &result && &nodes.base(other) != &result &&
                          is_reshape_of(*node.src[own], result) && is_dense(node, sizes_of(*node.src[own])) &&
                          is_aligned(node.data, 16) && nodes.is_private(result, {&node}) &&
                          (node.data == raw.data || !out.overlaps(nodes.range(raw))) &&
                          (node.data == other.data || !out.overlaps(nodes.range(other))) &&
                          !nodes.range(other).overlaps(nodes.range(raw)) && !out.overlaps(nodes.range(*raw.src[0])) &&
                          !(still_read && reads(*still_read, out));
        return fits ? &other : nullptr;
    };
    const auto fold_next = [&] {
        folded.push_back(nodes.next_work(folded.empty() ? position : folded.back()));
        product.out = floats(nodes[folded.back()]);
    };

    if (const Tensor * scale = operand_of_next(nodes.words.mul);
        scale && product.type == WeightType::F8_E4M3 && is_dense(*scale, {1, 1, 1, 1})) {
        product.scale = floats(*scale);
        fold_next();
    }
    if (const Tensor * residual = operand_of_next(nodes.words.add);
        residual && residual->n_element() == raw.n_element() && is_dense(*residual, sizes_of(*residual)) &&
        is_aligned(residual->data, 16)) {
        product.residual = floats(*residual);
        fold_next();
    }
    return folded;
}

} // namespace ssd::rules
