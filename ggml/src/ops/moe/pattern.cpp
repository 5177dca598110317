#include "ops/moe/pattern.h"

#include "graph/patterns/neighbours.h"

namespace ssd::moe {
namespace {

// The position of an `op` of F32 that has the node at `position` itself as its first operand, or -1.
int follower(const Nodes & nodes, int position, std::string_view op, int n_source, int n_param = 0) {
    const Tensor * node = nodes.reader(position, op, 0);
    return node && node->src[0] == &nodes[position] && node->type == F32 && has_only(*node, n_source, n_param) &&
                   is_dense(*node, sizes_of(nodes[position])) && is_aligned(node->data, 16)
               ? nodes.position_of(*node, position)
               : -1;
}

void add_scales(const Nodes & nodes, Stage & stage) {
    const int scaled = follower(nodes, stage.last(), "MUL", 2);
    const Tensor * gathered = scaled < 0 ? nullptr : nodes[scaled].src[1];
    if (!gathered || !nodes.is(*gathered, "GET_ROWS") || gathered->src[1] != stage.product->src[IDS] ||
        !nodes.is(*gathered->src[0], "REPEAT")) {
        return;
    }
    const Tensor &repeated = *gathered->src[0], &scales = *repeated.src[0];
    const int at_repeat = nodes.position_of(repeated, scaled), at_gather = nodes.position_of(*gathered, scaled);
    const int64_t n_expert = stage.product->src[WEIGHTS]->ne[2];
    if (at_repeat >= 0 && at_gather >= 0 && is_dense(scales, {1, n_expert, 1, 1}) && repeated.ne[0] == 1 &&
        nodes.base(scales).op == nodes.words.none) {
        stage.positions.insert(stage.positions.end(), {at_repeat, at_gather, scaled});
        stage.problem.epilogue.scales = floats(scales);
        stage.constants.push_back(&scales);
    }
}

void add_biases(const Nodes & nodes, Stage & stage) {
    const int biased = follower(nodes, stage.last(), "ADD_ID", 3);
    if (biased < 0 || nodes[biased].src[2] != stage.product->src[IDS]) {
        return;
    }
    const Tensor & biases = *nodes[biased].src[1];
    if (has_layout(biases, {stage.problem.weights.n_row, stage.product->src[WEIGHTS]->ne[2], 1, 1},
                   {1, stride_of(biases, 1), 0, 0})) {
        stage.positions.push_back(biased);
        stage.problem.epilogue.biases = floats(biases);
        stage.problem.epilogue.bias_stride = stride_of(biases, 1);
        stage.constants.push_back(&biases);
    }
}

// The stage whose result is `result`, if it multiplies the same rows by the same experts as `first`.
std::optional<Stage> twin_stage(const Nodes & nodes, const Tensor & result, const Stage & first) {
    const Tensor * product = &result;
    for (const char * op : {"ADD_ID", "MUL"}) {
        product = nodes.is(*product, op) ? product->src[0] : product;
    }
    const int position = nodes.position_of(*product, first.last());
    if (position < 0 || !nodes.is(*product, "MUL_MAT_ID") || product->src[ROWS] != first.product->src[ROWS] ||
        product->src[IDS] != first.product->src[IDS] ||
        product->src[WEIGHTS]->ne[2] != first.product->src[WEIGHTS]->ne[2]) {
        return std::nullopt;
    }
    Stage stage = whole_stage(nodes, position);
    return &nodes[stage.last()] == &result ? std::optional(std::move(stage)) : std::nullopt;
}

matmul::Problem with_output(matmul::Problem problem, Output output, const matmul::Glu & glu = {}) {
    problem.epilogue.output = output;
    problem.epilogue.glu = glu;
    return problem;
}

// The product that gives `view`, if that is a run of each of the stage's rows.
std::optional<matmul::Problem> part_of(const Nodes & nodes, const Stage & stage, const Tensor & view) {
    const Tensor & whole = nodes[stage.last()];
    const int64_t first = floats(view) - floats(whole);
    if (&nodes.base(view) != &whole || first < 0 || first + view.ne[0] > whole.ne[0] ||
        !has_layout(view, {view.ne[0], whole.ne[1], whole.ne[2], 1}, {1, whole.ne[0], whole.ne[0] * whole.ne[1], 0})) {
        return std::nullopt;
    }
    matmul::Problem part = stage.problem;
    part.weights.n_row = int(view.ne[0]);
    part.weights.data += first * part.weights.row_bytes;
    part.epilogue.biases += part.epilogue.biases ? first : 0;
    return part;
}

std::optional<Hidden> gate_after(const Nodes & nodes, const Stage & stage) {
    const Tensor * glu = nullptr;
    for (size_t i = 0; !glu && i < 2 * std::size(GLU_OPS); ++i) {
        glu = nodes.reader(stage.last(), GLU_OPS[i / 2], i % 2);
    }
    const std::optional<matmul::Glu> function = glu ? split_glu_of(nodes, *glu) : std::nullopt;
    if (!function || !is_dense(*glu, sizes_of(*glu)) || !is_aligned(glu->data, 16)) {
        return std::nullopt;
    }
    Hidden hidden{{{nodes.position_of(*glu, stage.last())}}, {stage}, {}};
    for (const auto & [operand, output] : {std::pair{glu->src[0], Output::GATE}, {glu->src[1], Output::GATED}}) {
        std::optional<matmul::Problem> product = part_of(nodes, stage, *operand);
        if (const std::optional<Stage> twin = product ? std::nullopt : twin_stage(nodes, *operand, stage)) {
            product = hidden.stages.emplace_back(*twin).problem;
        }
        if (!product) {
            return std::nullopt;
        }
        hidden.products.push_back(with_output(*product, output, *function));
    }
    return hidden;
}

} // namespace

std::optional<matmul::Glu> split_glu_of(const Nodes & nodes, const Tensor & node) {
    constexpr int IS_SWAPPED = 1;
    return node.src[1] && !node.op_params[IS_SWAPPED] ? glu_of(nodes, node) : std::nullopt;
}

Routing routing_of(const Tensor & product) {
    const Tensor & ids = *product.src[IDS];
    expect(has_layout(ids, {product.ne[1], product.ne[2], 1, 1}, {1, stride_of(ids, 1), 0, 0}, I32), UNKNOWN_FORM);
    return {reinterpret_cast<const int32_t *>(ids.data), stride_of(ids, 1), narrow(ids.ne[1]), narrow(ids.ne[0]),
            narrow(product.src[WEIGHTS]->ne[2])};
}

Activations input_of(const Tensor & product) {
    const Tensor & rows = *product.src[ROWS];
    Activations input{floats(rows), stride_of(rows, 2), narrow(rows.ne[2]), narrow(rows.ne[0])};
    input.n_slot = narrow(rows.ne[1]);
    input.slot_stride = stride_of(rows, 1);
    expect(has_layout(rows, sizes_of(rows), {1, input.slot_stride, input.stride, 0}) && is_aligned(rows.data, 8) &&
               (input.slot_stride | input.stride) % 2 == 0 && (input.n_slot == 1 || input.n_slot == product.ne[1]),
           UNKNOWN_FORM);
    return input;
}

Stage bare_stage(const Nodes & nodes, int position) {
    const Tensor &product = nodes[position], &weights = *product.src[WEIGHTS];
    const WeightFormat * format = weight_format(weights.type);
    expect(format && format->is_staged(), NO_KERNEL);
    return {{{position}}, &product, bare_product(product), {&weights}};
}

Stage whole_stage(const Nodes & nodes, int position) {
    Stage stage = bare_stage(nodes, position);
    add_scales(nodes, stage);
    add_biases(nodes, stage);
    return stage;
}

std::optional<Hidden> hidden_after(const Nodes & nodes, const Stage & stage) {
    const int relu = follower(nodes, stage.last(), "RELU", 1, 1),
              squared = relu < 0 ? -1 : follower(nodes, relu, "SQR", 1);
    return squared < 0 ? gate_after(nodes, stage)
                       : Hidden{{{relu, squared}}, {stage}, {with_output(stage.problem, Output::SQUARED_RELU)}};
}

const Tensor * down_after(const Nodes & nodes, const Hidden & hidden) {
    const Tensor &up = *hidden.stages[0].product, *down = nodes.reader(hidden.last(), "MUL_MAT_ID", ROWS);
    return down && down->src[ROWS] == &nodes[hidden.last()] && down->src[IDS] == up.src[IDS] &&
                   down->src[WEIGHTS]->ne[2] == up.src[WEIGHTS]->ne[2]
               ? down
               : nullptr;
}

std::optional<Sum> sum_after(const Nodes & nodes, const Stage & stage) {
    const int at_weighted = follower(nodes, stage.last(), "MUL", 2);
    if (at_weighted < 0) {
        return std::nullopt;
    }
    const Tensor & weighted = nodes[at_weighted];
    const int64_t n_column = weighted.ne[0], n_used = weighted.ne[1], n_token = weighted.ne[2];
    const auto is_slot = [&](const Tensor * view, int64_t slot) {
        return &nodes.base(*view) == &weighted && floats(*view) == floats(weighted) + slot * n_column &&
               has_layout(*view, {n_column, n_token, 1, 1}, {1, n_column * n_used, 0, 0});
    };
    Sum sum{{{at_weighted}}, weighted.src[1]};
    for (int64_t slot = lesser<int64_t>(n_used - 1, 1); slot < n_used; ++slot) {
        const Tensor * node = nodes.reader(sum.last(), slot == 0 ? "CONT" : "ADD", 0);
        if (!node || !has_only(*node, slot == 0 ? 1 : 2, 0) || !is_dense(*node, {n_column, n_token, 1, 1}) ||
            !(slot > 1 ? node->src[0] == &nodes[sum.last()] : is_slot(node->src[0], 0)) ||
            (slot > 0 && !is_slot(node->src[1], slot))) {
            return std::nullopt;
        }
        sum.positions.push_back(nodes.position_of(*node, sum.last()));
    }
    const bool fits = n_column % 4 == 0 && is_aligned(nodes[sum.last()].data, 16) &&
                      is_dense(*sum.router_weights, {1, n_used, n_token, 1});
    return fits ? std::optional(std::move(sum)) : std::nullopt;
}

} // namespace ssd::moe
