#include "ops/delta_net/pattern.h"

#include <cmath>

namespace ssd::delta_net {

Pattern::Pattern(const Nodes & nodes, int position)
    : MixerNodes(nodes, position), problem(problem_of(nodes[position])), node(&nodes[position]) {
    expect(!problem.gates_channels, "its mixer is KDA, with a gate for each channel");
    match_inputs();
    match_gates();
    match_snapshots();
    match_norm();
}

// Gives the heads before their norm, which the host makes as an RMS norm and a factor.
const Tensor & Pattern::match_unit_length(Operand operand, HeadMapping & mapping, float & epsilon) {
    constexpr const char * OTHER = "q and k are not given unit length here in a known way";
    const Tensor *read = node->src[operand], *made = &nodes.base(*read);
    mapping = nodes.is(*made, "REPEAT") ? HeadMapping::GROUPED : HeadMapping::TILED;
    if (mapping == HeadMapping::GROUPED) {
        const Tensor &repeat = member(made, "REPEAT", 1, 0, OTHER), &once = *repeat.src[0];
        const int64_t n_row = int64_t(problem.n_token) * problem.n_seq, n_key_head = nodes.base(once).ne[1];
        expect(is_reshape_of(*read, repeat) && is_dense(once, {HEAD_DIM, 1, n_key_head, n_row}) &&
                   is_dense(repeat, {HEAD_DIM, problem.n_head / n_key_head, n_key_head, n_row}) &&
                   read->ne[1] == problem.n_head,
               OTHER);
        made = &nodes.base(*(read = &once));
    }
    const Tensor &scaled = member(made, "SCALE", 1, 1, OTHER), &norm = member(scaled.src[0], "RMS_NORM", 1, 1, OTHER);
    expect(is_reshape_of(*read, scaled) && is_dense(scaled, sizes_of(scaled)) &&
               std::abs(float_parameter(scaled, 0) * std::sqrt(float(HEAD_DIM)) - 1) < 1e-6f,
           OTHER);
    epsilon = float_parameter(norm, 0) * HEAD_DIM;
    return *norm.src[0];
}

void Pattern::match_inputs() {
    constexpr const char * OTHER = "q, k and v are not made here by one convolution and SiLU";
    Problem & p = problem;
    const Tensor & active = member(&nodes.base(*node->src[V]), "SILU", 1, 1, OTHER);
    HeadMapping mapping;
    float epsilon;
    const Tensor &q = match_unit_length(Q, p.mapping, p.qk_epsilon), &k = match_unit_length(K, mapping, epsilon);
    expect(mapping == p.mapping && epsilon == p.qk_epsilon, "q and k are not normalised alike");
    p.normalises_qk = true;
    p.n_key_head = narrow(k.ne[1]);

    const int64_t C = int64_t(2 * p.n_key_head + p.n_head) * HEAD_DIM, T = p.n_token, S = p.n_seq;
    const Convolution conv = match_convolution(active.src[0], {C, T, S, 1}, OTHER);
    const HistoryStore store = match_history_store();
    const Tensor & raw = *window->src[1];
    expect(is_dense(active, {C, T, S, 1}), OTHER);

    int64_t column = 0;
    const auto input = [&](const Tensor & view, int n_head) {
        expect(&nodes.base(view) == &active && floats(view) == floats(active) + column &&
                   has_layout(view, {HEAD_DIM, n_head, T, S}, {1, HEAD_DIM, C, C * T}),
               OTHER);
        Input part{{floats(raw) + column, HEAD_DIM, stride_of(raw, 0), stride_of(raw, 2)}, conv, store};
        part.conv.weights += column * CONV_WIDTH;
        part.conv.history += column * CONV_HISTORY;
        part.next_history.data += column * CONV_HISTORY;
        column += int64_t(n_head) * HEAD_DIM;
        return part;
    };
    p.q = input(q, p.n_key_head);
    p.k = input(k, p.n_key_head);
    p.v = input(*node->src[V], p.n_head);
}

void Pattern::match_gates() {
    constexpr const char * OTHER = "g is not made here by a bias, softplus and a factor";
    Problem & p = problem;
    const Tensor & g = member(&nodes.base(*node->src[G]), "MUL", 2, 0, OTHER);
    const Tensor & biased = member(member(g.src[0], "SOFTPLUS", 1, 1, OTHER).src[0], "ADD", 2, 0, OTHER);
    const Tensor &alpha = *biased.src[0], &dt_bias = *biased.src[1], &A = *g.src[1];
    const Sizes sizes{p.n_head, p.n_token, p.n_seq, 1};
    expect(is_reshape_of(*node->src[G], g) && is_dense(g, sizes) && is_dense(A, {p.n_head, 1, 1, 1}) &&
               is_dense(dt_bias, sizes_of(A)) &&
               has_layout(alpha, sizes, {1, stride_of(alpha, 1), stride_of(alpha, 2), 0}),
           OTHER);
    p.g = {floats(alpha), 1, stride_of(alpha, 1), stride_of(alpha, 2)};
    p.A = floats(A);
    p.dt_bias = floats(dt_bias);

    if (const Tensor * beta = node->src[BETA]; nodes.is(*beta, "SIGMOID") && can_fold_sigmoid(*beta)) {
        const Tensor & b = *member(beta, "SIGMOID", 1, 1, "beta's sigmoid is not applied here").src[0];
        p.beta = heads_of(b, sizes_of(*beta));
        p.beta_is_logit = true;
    }
}

void Pattern::match_snapshots() {
    Problem & p = problem;
    FinishProblem copy{};
    match_state_store(copy, p.state_out, int64_t(p.n_head) * HEAD_STATE_SIZE, p.n_seq, lesser(p.n_snapshot, p.n_token));
    p.state_out = copy.cache;
    p.stride_snapshot = copy.cache_stride_snapshot;
    p.n_snapshot = copy.n_snapshot;
}

void Pattern::match_norm() {
    constexpr const char * OTHER = "the output is not followed here by a norm with a SiLU gate";
    Problem & p = problem;
    const Tensor & norm = member(reader_of(*node, "RMS_NORM", 0), "RMS_NORM", 1, 1, OTHER);
    weighted = &member(reader_of(norm, "MUL", 0), "MUL", 2, 0, OTHER);
    output = &member(reader_of(*weighted, "MUL", 0), "MUL", 2, 0, OTHER);
    gate = &member(output->src[1], "SILU", 1, 1, OTHER);

    const Tensor &y = *norm.src[0], &weights = *weighted->src[1];
    const Sizes sizes{HEAD_DIM, p.n_head, p.n_token, p.n_seq};
    expect(y.data == node->data && is_dense(y, sizes) && weighted->src[0] == &norm && output->src[0] == weighted &&
               is_dense(weights, {HEAD_DIM, 1, 1, 1}) && is_dense(*output, sizes),
           OTHER);
    expect(is_aligned(output->data, 16), UNALIGNED_ROWS);
    p.norm = {floats(weights), float_parameter(norm, 0), false, heads_of(*gate->src[0], sizes), p.out};
    p.norm.out.data = floats(*output);
    p.out.data = nullptr;
}

} // namespace ssd::delta_net
