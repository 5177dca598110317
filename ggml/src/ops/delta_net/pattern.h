// Recognises a mixer's nodes by their edges, sizes and strides:
//
//     window = concat(history, transpose(qkv))     history_store copies its last columns to the cache
//     q, k and v are views of silu(conv(window))   q and k get unit length, and may be repeated
//     g      = softplus(alpha + dt_bias) A
//     node   = delta_net(q, k, v, g, sigmoid(b))   state_store copies its snapshots to the cache
//     output = rms_norm(node) weights silu(z)

#pragma once

#include "graph/patterns/mixers.h"
#include "ops/delta_net/node.h"

namespace ssd::delta_net {

using namespace patterns;

struct Pattern : MixerNodes {
    // Throws a Mismatch where the nodes around the one at `position` are anything else.
    Pattern(const Nodes & nodes, int position);

    // Reads the mixer's inputs and the rows that the host has gathered, and writes the caches and the output.
    Problem problem;

    const Tensor *node, *weighted, *gate, *output;

  private:
    void match_inputs();
    const Tensor & match_unit_length(Operand operand, HeadMapping & mapping, float & epsilon);
    void match_gates();
    void match_snapshots();
    void match_norm();
};

// Whether b has a value for each head at even strides. Qwen3-Next interleaves it with alpha, and the host then applies
// the sigmoid.
inline bool can_fold_sigmoid(const Tensor & sigmoid) { return sigmoid.ne[0] == 1; }

} // namespace ssd::delta_net
