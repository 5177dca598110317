#include "ops/delta_net/node.h"

#include <cmath>

namespace ssd::delta_net {

using namespace graph;

Heads heads_of(const Tensor & t, const Sizes & sizes) {
    expect(has_layout(t, sizes, {1, stride_of(t, 1), stride_of(t, 2), stride_of(t, 3)}), UNKNOWN_FORM);
    return {floats(t), stride_of(t, 1), stride_of(t, 2), stride_of(t, 3)};
}

Problem problem_of(const Tensor & node) {
    expect(has_only(node, OPERANDS, 1) && node.op_params[0] >= 1, UNKNOWN_FORM);
    const Tensor &v = *node.src[V], &state = *node.src[STATE];
    expect(v.ne[0] == HEAD_DIM, "its head dim is not 128");
    Problem p{};
    p.head_dim = HEAD_DIM;
    p.n_head = narrow(v.ne[1]);
    p.n_token = narrow(v.ne[2]);
    p.n_seq = p.n_slot = narrow(v.ne[3]);
    p.n_key_head = narrow(node.src[K]->ne[1]);
    p.n_snapshot = node.op_params[0];
    p.mapping = HeadMapping::TILED;
    p.scale = 1 / std::sqrt(float(HEAD_DIM));
    p.gates_channels = node.src[G]->ne[0] != 1;

    const int64_t H = p.n_head, T = p.n_token, S = p.n_seq, row = H * HEAD_DIM;
    p.q = {heads_of(*node.src[Q], {HEAD_DIM, p.n_key_head, T, S}), {}, {}};
    p.k = {heads_of(*node.src[K], {HEAD_DIM, p.n_key_head, T, S}), {}, {}};
    p.v = {heads_of(v, sizes_of(v)), {}, {}};
    p.g = heads_of(*node.src[G], {p.gates_channels ? HEAD_DIM : 1, H, T, S});
    p.beta = heads_of(*node.src[BETA], {1, H, T, S});
    expect(H % p.n_key_head == 0 && is_dense(state, {HEAD_DIM, HEAD_DIM, H, S}) &&
               is_dense(node, {row, S * (T + int64_t(p.n_snapshot) * HEAD_DIM), 1, 1}),
           UNKNOWN_FORM);
    p.out = {floats(node), HEAD_DIM, row, row * T};
    p.state_in = floats(state);
    p.state_out = floats(node) + row * T * S;
    p.stride_snapshot = S * H * HEAD_STATE_SIZE;
    return p;
}

} // namespace ssd::delta_net
