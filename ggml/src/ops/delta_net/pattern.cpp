#include "ops/delta_net/pattern.h"

#include <cmath>

namespace ssd::delta_net {
namespace {

// Whether an input's histories, old and new, lie `n_channel` channels after the first one's.
bool follows(const Input & input, const Input & first, int64_t n_channel) {
    const HistoryStore & store = input.next_history;
    return input.conv.history == first.conv.history + n_channel * CONV_HISTORY &&
           input.conv.history_stride_seq == first.conv.history_stride_seq &&
           store.data == first.next_history.data + n_channel * CONV_HISTORY &&
           store.stride_seq == first.next_history.stride_seq && store.n_slot == 1 && !store.slots;
}

} // namespace

Pattern::Pattern(const Nodes & nodes, int position, bool takes_copy)
    : MixerNodes(nodes, position), problem(problem_of(nodes[position])), node(&nodes[position]) {
    match_inputs();
    match_gates();
    match_snapshots();
    match_norm(takes_copy);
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
    constexpr const char * OTHER = "q, k and v are not made here by a convolution and SiLU";
    Problem & p = problem;
    HeadMapping mapping;
    float epsilon;
    const Tensor &q = match_unit_length(Q, p.mapping, p.qk_epsilon), &k = match_unit_length(K, mapping, epsilon);
    expect(mapping == p.mapping && epsilon == p.qk_epsilon, "q and k are not normalised alike");
    p.normalises_qk = true;
    p.n_key_head = narrow(k.ne[1]);

    const bool is_joint = &nodes.base(q) == &nodes.base(k);
    const int64_t n_channel = int64_t(2 * p.n_key_head + p.n_head) * HEAD_DIM, T = p.n_token, S = p.n_seq;
    const Tensor * active = nullptr;
    Input whole{};                  // all that the last convolution makes
    int64_t column = 0, before = 0; // the channels before an input, in that and in all
    for (const auto & [view, input] :
         {std::pair<const Tensor *, Input *>{&q, &p.q}, {&k, &p.k}, {node->src[V], &p.v}}) {
        const int64_t n_head = input == &p.v ? p.n_head : p.n_key_head, C = is_joint ? n_channel : n_head * HEAD_DIM;
        if (!active || !is_joint) {
            active = &member(&nodes.base(*view), "SILU", 1, 1, OTHER);
            const Tensor & sums = nodes.base(*active->src[0]);
            whole.conv = match_convolution(&sums, {C, T, S, 1}, OTHER);
            whole.next_history = match_history_store();
            windows.push_back(window);
            history_stores.push_back(history_store);
            expect(is_reshape_of(*active->src[0], sums) && is_dense(*active, sizes_of(*active)), OTHER);
            column = 0;
        }
        expect(&nodes.base(*view) == active && floats(*view) == floats(*active) + column &&
                   has_layout(*view, {HEAD_DIM, n_head, T, S}, {1, HEAD_DIM, C, C * T}),
               OTHER);
        const Tensor & raw = *window->src[1];
        *input = {
            {floats(raw) + column, HEAD_DIM, stride_of(raw, 0), stride_of(raw, 2)}, whole.conv, whole.next_history};
        input->conv.weights += column * CONV_WIDTH;
        input->conv.history += column * CONV_HISTORY;
        input->next_history.data += column * CONV_HISTORY;
        expect(is_joint || follows(*input, p.q, before), "the histories of q, k and v are not parts of the same rows");
        column += n_head * HEAD_DIM;
        before += n_head * HEAD_DIM;
    }

    first_histories = windows[0]->src[0];
    if (!is_joint) {
        first_histories = first_histories->src[0];
        expect(nodes.is_view(*windows[0]->src[0]) && floats(*first_histories) == p.q.conv.history &&
                   is_dense(*first_histories, {n_channel * CONV_HISTORY, S, 1, 1}) &&
                   p.q.conv.history_stride_seq == n_channel * CONV_HISTORY,
               OTHER);
    }
}

// Whether they are [n_seq][n_token][n_key_head][its value heads].
bool Pattern::has_groups(const Tensor & gates) const {
    const Problem & p = problem;
    return p.mapping == HeadMapping::GROUPED && !p.gates_channels &&
           has_layout(gates, {p.heads_per_key(), p.n_key_head, p.n_token, p.n_seq},
                      {1, stride_of(gates, 1), stride_of(gates, 2), stride_of(gates, 3)});
}

void Pattern::match_gates() {
    constexpr const char * OTHER = "g is not made here by a bias, softplus and a factor";
    Problem & p = problem;
    const Tensor & g = member(&nodes.base(*node->src[G]), "MUL", 2, 0, OTHER);
    const Tensor & step = member(&nodes.base(*g.src[0]), "SOFTPLUS", 1, 1, OTHER);
    const Tensor & biased = member(step.src[0], "ADD", 2, 0, OTHER);
    const Tensor &alpha = *biased.src[0], &dt_bias = *biased.src[1], &A = *g.src[1];
    const int64_t H = p.n_head, T = p.n_token, S = p.n_seq, size = p.gates_channels ? HEAD_DIM : 1;
    const Sizes rows = p.gates_channels ? Sizes{size * H, T * S, 1, 1} : Sizes{H, T, S, 1};
    const int64_t stride = stride_of(alpha, 1), stride_seq = p.gates_channels ? stride * T : stride_of(alpha, 2);
    expect(is_reshape_of(*node->src[G], g) && is_reshape_of(*g.src[0], step) &&
               is_dense(g, p.gates_channels ? Sizes{size, H, T * S, 1} : rows) &&
               is_dense(A, p.gates_channels ? Sizes{1, H, 1, 1} : Sizes{H, 1, 1, 1}) &&
               is_dense(dt_bias, {size * H, 1, 1, 1}) && has_layout(alpha, rows, {1, stride, stride_seq, 0}),
           OTHER);
    p.g = {floats(alpha), size, stride, stride_seq};
    p.A = floats(A);
    p.dt_bias = floats(dt_bias);

    const auto read_groups = [&](const Tensor & gates, Heads & heads, int & gap) {
        heads = {floats(gates), 1, stride_of(gates, 2), stride_of(gates, 3)};
        gap = int(stride_of(gates, 1)) - p.heads_per_key();
    };
    if (nodes.is(alpha, "CONT") && has_groups(*alpha.src[0])) {
        read_groups(*member(&alpha, "CONT", 1, 0, OTHER).src[0], p.g, p.g_gap);
    }

    const Tensor &beta = *node->src[BETA], &sigmoid = nodes.base(beta);
    if (!nodes.is(sigmoid, "SIGMOID")) {
        return;
    }
    if (&sigmoid == &beta) {
        p.beta = heads_of(*sigmoid.src[0], sizes_of(beta));
    } else if (is_reshape_of(beta, sigmoid) && has_groups(*sigmoid.src[0])) {
        read_groups(*sigmoid.src[0], p.beta, p.beta_gap);
    } else {
        return;
    }
    member(&sigmoid, "SIGMOID", 1, 1, "beta's sigmoid is not applied here");
    p.beta_is_logit = true;
}

void Pattern::match_snapshots() {
    Problem & p = problem;
    FinishProblem copy{};
    match_state_store(copy, p.state_out, int64_t(p.n_head) * HEAD_STATE_SIZE, p.n_seq, lesser(p.n_snapshot, p.n_token));
    p.state_out = copy.cache;
    p.stride_snapshot = copy.cache_stride_snapshot;
    p.n_snapshot = copy.n_snapshot;
}

void Pattern::match_norm(bool takes_copy) {
    constexpr const char * OTHER = "the output is not followed here by a gated norm";
    Problem & p = problem;
    const Sizes sizes{HEAD_DIM, p.n_head, p.n_token, p.n_seq}, flat{HEAD_DIM, p.n_head, sizes[2] * sizes[3], 1};
    const auto is_output_of = [&](const Tensor & y, const Tensor & made) {
        return y.data == made.data && (is_dense(y, sizes) || is_dense(y, flat));
    };
    const Tensor * made = node;
    if (const Tensor * copy = reader_of(*node, "CONT", 0)) {
        made = &member(copy, "CONT", 1, 0, OTHER);
        expect(is_output_of(*copy->src[0], *node), OTHER);
    }
    const Tensor & norm = member(reader_of(*made, "RMS_NORM", 0), "RMS_NORM", 1, 1, OTHER);
    weighted = &member(reader_of(norm, "MUL", 0), "MUL", 2, 0, OTHER);
    output = &member(reader_of(*weighted, "MUL", 0), "MUL", 2, 0, OTHER);
    const bool is_sigmoid = nodes.is(*output->src[1], "SIGMOID");
    gate = &member(output->src[1], is_sigmoid ? "SIGMOID" : "SILU", 1, 1, OTHER);

    const Tensor & weights = *weighted->src[1];
    expect(is_output_of(*norm.src[0], *made) && weighted->src[0] == &norm && output->src[0] == weighted &&
               is_dense(weights, {HEAD_DIM, 1, 1, 1}) && is_dense(*output, sizes_of(norm)),
           OTHER);
    Heads z = heads_of(*gate->src[0], sizes_of(norm));
    z.stride_seq = sizes_of(norm) == sizes ? z.stride_seq : z.stride_token * p.n_token;
    if (const Tensor * copy = takes_copy ? reader_of(*output, "CONT", 0) : nullptr; copy && copy->src[0] == output) {
        output = &member(copy, "CONT", 1, 0, OTHER);
    }
    expect(is_aligned(output->data, 16), UNALIGNED_ROWS);
    p.norm = {floats(weights), float_parameter(norm, 0), is_sigmoid, z, p.out};
    p.norm.out.data = floats(*output);
    p.out.data = nullptr;
}

} // namespace ssd::delta_net
