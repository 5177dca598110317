// Recognises a mixer's nodes by their edges, sizes and strides:
//
//     window = concat(history, transpose(qkv))     history_store copies its last columns to the cache
//     q, k and v are views of silu(conv(window))   q and k get unit length, and may be repeated
//     g      = softplus(alpha + dt_bias) A
//     node   = delta_net(q, k, v, g, sigmoid(b))   state_store copies its snapshots to the cache
//     output = rms_norm(node) weights silu(z)
//
// Qwen3-Next's alpha is a copy, as it and b have a part for each key head in turn.
// Kimi's has a window for each of q, k and v, a g for each channel, sigmoid(z), and copies on either side of the norm.

#pragma once

#include "graph/patterns/mixers.h"
#include "ops/delta_net/node.h"

namespace ssd::delta_net {

using namespace patterns;

struct Pattern : MixerNodes {
    // Throws a Mismatch where the nodes around the one at `position` are anything else.
    // With `takes_copy`, a copy of the gated norm is the output.
    Pattern(const Nodes & nodes, int position, bool takes_copy);

    // Reads the mixer's inputs and the rows that the host has gathered, and writes the caches and the output.
    Problem problem;

    const Tensor *node, *weighted, *gate, *output;
    std::vector<const Tensor *> windows, history_stores; // one of each, or those of q, k and v
    const Tensor * first_histories;                      // of all three, with a row for each sequence

  private:
    void match_inputs();
    const Tensor & match_unit_length(Operand operand, HeadMapping & mapping, float & epsilon);
    void match_gates();
    bool has_groups(const Tensor & gates) const;
    void match_snapshots();
    void match_norm(bool takes_copy);
};

} // namespace ssd::delta_net
