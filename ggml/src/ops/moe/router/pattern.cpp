#include "ops/moe/router/pattern.h"

#include "graph/patterns/neighbours.h"

#include <cmath>

namespace ssd::router {
namespace {

constexpr const char * OTHER_ROUTER = "it has groups of experts, or another form that the kernels do not know";
constexpr int DESCENDING = 1;
constexpr int MOST_BEFORE_SORT = 3;

class Walk {
  public:
    Walk(const Nodes & nodes, int position) : nodes(nodes), positions{position} {}

    // The next node, if it is this op on `operand` in these rows, and has nothing more than is known of the op.
    const Tensor * next(std::string_view op, const Tensor & operand, int64_t row_length, int n_source, int n_param) {
        const int at = nodes.next_work(positions.back());
        const Tensor * node = at < 0 ? nullptr : &nodes[at];
        if (!node || !nodes.is(*node, op) || !has_only(*node, n_source, n_param) ||
            &nodes.base(*node->src[0]) != &operand || !is_reshape_of(*node->src[0], operand) ||
            node->src[0]->ne[0] != row_length) {
            return nullptr;
        }
        positions.push_back(at);
        return node;
    }

    const Tensor * softmax(const Tensor & operand, int64_t row_length) {
        const Tensor * node = next("SOFT_MAX", operand, row_length, 1, 1);
        expect(!node || float_parameter(*node, 0) == 1, OTHER_ROUTER);
        return node;
    }

    // If a bias is added to `scores` next, that sum takes its place.
    const float * bias(const Tensor *& scores, int64_t n_expert) {
        const Tensor * sum = next("ADD", *scores, n_expert, 2, 0);
        if (!sum) {
            return nullptr;
        }
        expect(is_dense(*sum->src[1], {n_expert, 1, 1, 1}) && sum->src[1]->op == nodes.words.none, OTHER_ROUTER);
        scores = sum;
        return floats(*constants.emplace_back(sum->src[1]));
    }

    const Nodes & nodes;
    std::vector<int> positions;
    std::vector<const Tensor *> constants;
};

// From the chosen scores on. Returns the last node.
const Tensor * match_weighing(Walk & walk, const Tensor * chosen, Problem & p) {
    if (const Tensor * node = walk.softmax(*chosen, p.n_used)) {
        p.has_softmax_of_chosen = true;
        chosen = node;
    }
    p.least_sum = -INFINITY;
    if (const Tensor * sum = walk.next("SUM_ROWS", *chosen, p.n_used, 1, 0)) {
        if (const Tensor * clamp = walk.next("CLAMP", *sum, 1, 1, 2)) {
            expect(float_parameter(*clamp, 1) == INFINITY, OTHER_ROUTER);
            p.least_sum = float_parameter(*(sum = clamp), 0);
        } else if (const Tensor * offset = walk.next("SCALE", *sum, 1, 1, 2)) {
            expect(float_parameter(*offset, 0) == 1, OTHER_ROUTER);
            p.sum_offset = float_parameter(*(sum = offset), 1);
        }
        chosen = walk.next("DIV", *chosen, p.n_used, 2, 0);
        expect(chosen && chosen->src[1] == sum, OTHER_ROUTER);
        p.divides = true;
    }
    const Tensor * scaled = walk.next("SCALE", *chosen, 1, 1, 1);
    p.scale = scaled ? float_parameter(*scaled, 0) : 1;
    return scaled ? scaled : chosen;
}

} // namespace

bool is_router(const Nodes & nodes, int position) {
    for (int i = 0; i <= MOST_BEFORE_SORT && (position = nodes.next_work(position)) >= 0; ++i) {
        if (nodes.is(nodes[position], "ARGSORT")) {
            return true;
        }
    }
    return false;
}

Match match_router(const Nodes & nodes, int position) {
    const Tensor &logits = nodes[position], &weights = *logits.src[0];
    const int64_t n_expert = logits.ne[0], n_token = logits.ne[1];
    const std::optional<Activations> rows = patterns::rows_as_activations(*logits.src[1]);
    // Weights that are split over several cards have `extra`. Any request for the sums' precision is served.
    expect(rows && rows->n_token == n_token && has_only(logits, 2, 1) && !weights.extra &&
               is_dense(weights, {rows->n_column, n_expert, 1, 1}) && is_aligned(weights.data, 16),
           UNKNOWN_FORM);
    Problem p{};
    p.activations = *rows;
    p.weights = floats(weights);
    p.n_expert = narrow(n_expert);

    Walk walk(nodes, position);
    const Tensor * scores = &logits;
    p.logit_bias = walk.bias(scores, n_expert);
    if (const Tensor * sigmoid = walk.next("SIGMOID", *scores, n_expert, 1, 1)) {
        p.gating = Gating::SIGMOID;
        scores = sigmoid;
    } else if (const Tensor * softmax = walk.softmax(*scores, n_expert)) {
        p.gating = Gating::SOFTMAX;
        scores = softmax;
    }
    const Tensor * keys = scores;
    p.choice_bias = walk.bias(keys, n_expert);
    const Tensor * order = walk.next("ARGSORT", *keys, n_expert, 1, 1);
    expect(order && order->op_params[0] == DESCENDING && is_dense(*order, {n_expert, n_token, 1, 1}, I32),
           OTHER_ROUTER);
    const int at_order = walk.positions.back();
    p.order = reinterpret_cast<int32_t *>(order->data);

    const Tensor * chosen = walk.next("GET_ROWS", *scores, 1, 2, 0);
    expect(chosen, OTHER_ROUTER);
    const Tensor & ids = *chosen->src[1];
    expect(&nodes.base(ids) == order && ids.data == order->data && ids.ne[0] <= n_expert &&
               has_layout(ids, {ids.ne[0], n_token, 1, 1}, {1, n_expert, 0, 0}, I32) &&
               sizes_of(*chosen->src[0]) == Sizes{1, n_expert, n_token, 1},
           OTHER_ROUTER);
    p.n_used = int(ids.ne[0]);

    const Tensor & out = *match_weighing(walk, chosen, p);
    expect(is_dense(out, sizes_of(out)), UNKNOWN_FORM);
    p.out = floats(out);
    walk.constants.push_back(&weights);
    return {p, walk.positions, at_order, walk.constants};
}

} // namespace ssd::router
