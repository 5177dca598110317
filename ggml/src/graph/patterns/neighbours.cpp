#include "graph/patterns/neighbours.h"

#include <climits>

namespace ssd::patterns {
namespace {

bool is_node(const Nodes & nodes, const Tensor & node, std::string_view op, int n_source, int n_param) {
    return nodes.is(node, op) && node.type == F32 && has_only(node, n_source, n_param);
}

std::optional<Activations> gate_of(const Tensor & glu, const matmul::Glu & function) {
    const bool is_split = glu.src[1] != nullptr, is_swapped = glu.op_params[1] != 0;
    std::optional<Activations> a = rows_as_activations(*glu.src[0]);
    const std::optional<Activations> other = rows_as_activations(*glu.src[is_split]);
    if (!a || !other || (is_split && is_swapped) || glu.ne[0] % 4 != 0) {
        return std::nullopt;
    }
    a->n_column = int(glu.ne[0]);
    a->glu = function;
    a->prologue = function.prologue();
    a->factor = other->data + (is_split || is_swapped ? 0 : a->n_column);
    a->factor_stride = other->stride;
    a->data += is_swapped ? a->n_column : 0;
    return a;
}

// `last` reads `first`.
std::optional<Activations> function_of_two(const Nodes & nodes, const Tensor & first, const Tensor & last) {
    std::optional<Activations> a = first.src[0] ? rows_as_activations(*first.src[0]) : std::nullopt;
    if (a && is_node(nodes, first, "RELU", 1, 1) && is_node(nodes, last, "SQR", 1, 0)) {
        a->prologue = matmul::Prologue::SQUARED_RELU;
        return a;
    }
    if (a && is_node(nodes, first, "RMS_NORM", 1, 1) && is_node(nodes, last, "MUL", 2, 0) &&
        is_dense(*last.src[1], {a->n_column, 1, 1, 1}) && is_aligned(last.src[1]->data, 16)) {
        a->prologue = matmul::Prologue::NORM;
        a->factor = floats(*last.src[1]);
        a->norm_length = a->n_column;
        a->epsilon = float_parameter(first, 0);
        return a;
    }
    return std::nullopt;
}

std::optional<NodeAfter> node_after(const Nodes & nodes, int from, NodeAfter::Role role) {
    NodeAfter after{nodes.next_work(from), role, nullptr, 1};
    const bool is_factor = role == NodeAfter::FACTOR;
    const char * const op = is_factor ? "SCALE" : role == NodeAfter::SCALE ? "MUL" : "ADD";
    if (after.position < 0 || !is_node(nodes, nodes[after.position], op, is_factor ? 1 : 2, is_factor)) {
        return std::nullopt;
    }
    const Tensor &node = nodes[after.position], &result = nodes[from];
    const int own = is_factor || &nodes.base(*node.src[0]) == &result ? 0 : 1;
    if (&nodes.base(*node.src[own]) != &result || !is_reshape_of(*node.src[own], result) ||
        !is_dense(node, sizes_of(*node.src[own])) || !is_aligned(node.data, 16)) {
        return std::nullopt;
    }
    if (is_factor) {
        after.factor = float_parameter(node, 0);
        return after;
    }
    const Tensor & other = *(after.operand = node.src[1 - own]);
    const bool is_whole = other.n_element() == result.n_element();
    const bool fits =
        role == NodeAfter::SCALE
            ? is_dense(other, {1, 1, 1, 1})
            : is_aligned(other.data, 16) && (after.is_sum() ? is_whole && is_dense(other, sizes_of(other))
                                                            : !is_whole && is_dense(other, {result.ne[0], 1, 1, 1}));
    return fits && &nodes.base(other) != &result ? std::optional(after) : std::nullopt;
}

template <class IsWanted> std::vector<NodeAfter> chain_after(const Nodes & nodes, int position, IsWanted is_wanted) {
    std::vector<NodeAfter> after;
    for (int i = 0; i <= NodeAfter::SECOND_RESIDUAL; ++i) {
        const auto role = NodeAfter::Role(i);
        if (const auto next = is_wanted(role) ? node_after(nodes, position, role) : std::nullopt) {
            position = after.emplace_back(*next).position;
        }
    }
    return after;
}

} // namespace

std::optional<Activations> rows_as_activations(const Tensor & t) {
    const int64_t n_token = t.ne[1] * t.ne[2] * t.ne[3];
    const int64_t stride = stride_of(t, t.ne[1] > 1 ? 1 : t.ne[2] > 1 ? 2 : 3);
    if (!has_layout(t, sizes_of(t), {1, stride, stride * t.ne[1], stride * t.ne[1] * t.ne[2]}) ||
        !is_aligned(t.data, 16) || stride % 4 != 0 || n_token > INT_MAX / 2 || t.ne[0] > INT_MAX) {
        return std::nullopt;
    }
    return Activations{floats(t), stride, int(n_token), int(t.ne[0])};
}

// GELU's tanh form is a sigmoid of twice its polynomial.
std::optional<matmul::Glu> glu_of(const Nodes & nodes, const Tensor & node) {
    constexpr float GELU_SLOPE = 1.5957691f, GELU_CUBIC = 0.044715f * GELU_SLOPE, QUICK_SLOPE = 1.702f;
    const auto is = [&](std::string_view op, int n_param) {
        return node.op == nodes.words.glu && is_node(nodes, node, op, node.src[1] ? 2 : 1, n_param);
    };
    if (is("SWIGLU_OAI", 4) && float_parameter(node, 3) >= 0) {
        return matmul::Glu{float_parameter(node, 2), 0, float_parameter(node, 3), 1};
    }
    return is("SWIGLU", 2)        ? std::optional(matmul::Glu{})
           : is("GEGLU", 2)       ? std::optional(matmul::Glu{GELU_SLOPE, GELU_CUBIC})
           : is("GEGLU_QUICK", 2) ? std::optional(matmul::Glu{QUICK_SLOPE})
                                  : std::nullopt;
}

std::optional<FunctionBefore> function_before(const Nodes & nodes, int position) {
    const Tensor & input = *nodes[position].src[1];
    const int at_last = nodes.previous_work(position);
    if (at_last < 0 || &nodes[at_last] != &nodes.base(input) || !is_reshape_of(input, nodes[at_last]) ||
        nodes[at_last].ne[0] != input.ne[0]) {
        return std::nullopt;
    }
    const Tensor & last = nodes[at_last];
    if (const std::optional<matmul::Glu> glu = glu_of(nodes, last)) {
        const std::optional<Activations> gate = gate_of(last, *glu);
        return gate ? std::optional(FunctionBefore{*gate, {at_last}}) : std::nullopt;
    }
    const int at_first = nodes.previous_work(at_last);
    if (at_first < 0 || last.src[0] != &nodes[at_first]) {
        return std::nullopt;
    }
    const std::optional<Activations> function = function_of_two(nodes, nodes[at_first], last);
    return function ? std::optional(FunctionBefore{*function, {at_first, at_last}}) : std::nullopt;
}

std::optional<GluAfter> glu_after(const Nodes & nodes, int first, int second) {
    const int position = nodes.next_work(second);
    const std::optional<matmul::Glu> glu = position < 0 ? std::nullopt : glu_of(nodes, nodes[position]);
    if (!glu) {
        return std::nullopt;
    }
    const Tensor & node = nodes[position];
    const auto reads = [&](int gate, int up) { return node.src[0] == &nodes[gate] && node.src[1] == &nodes[up]; };
    const bool fits = node.op_params[1] == 0 && is_dense(node, sizes_of(nodes[first]));
    return fits && (reads(first, second) || reads(second, first))
               ? std::optional(GluAfter{position, *glu, reads(first, second)})
               : std::nullopt;
}

std::vector<NodeAfter> nodes_after(const Nodes & nodes, int position, Foldable foldable) {
    const bool has_scale = foldable.scales_any_type || WeightType(nodes[position].src[0]->type) == WeightType::F8_E4M3;
    return chain_after(nodes, position, [&](NodeAfter::Role role) {
        return role == NodeAfter::SCALE    ? has_scale
               : role == NodeAfter::BIASES ? foldable.has_biases
                                           : role <= foldable.last;
    });
}

std::vector<NodeAfter> sums_after(const Nodes & nodes, int position, NodeAfter::Role first) {
    return chain_after(nodes, position, [&](NodeAfter::Role role) { return role >= first; });
}

void fold(matmul::Epilogue & e, const Nodes & nodes, const NodeAfter & node) {
    if (node.role == NodeAfter::FACTOR) {
        e.factor = node.factor;
    } else if (node.role == NodeAfter::SCALE) {
        e.scales = floats(*node.operand);
    } else if (node.role == NodeAfter::BIASES) {
        e.biases = floats(*node.operand);
    } else {
        (node.role == NodeAfter::RESIDUAL ? e.residual : e.second_residual) = floats(*node.operand);
    }
    e.out = floats(nodes[node.position]);
}

} // namespace ssd::patterns
