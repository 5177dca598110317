// A small attention for the proofs of decode and prefill, and its plain reference.

#pragma once

#include "graph/proof.h"
#include "ops/attention/problem.h"

namespace ssd::attention {

// It has one sequence and one KV head, a causal mask, and the sinks, the soft cap and the table of `like`.
struct Sample {
    Sample(graph::Rig & rig, const AttentionProblem & like, int dim, CacheTypes types, int n_query);

    AttentionProblem problem;
    std::vector<float> exact;
};

// What sets one such attention apart from another, for graph::Kernel::variant.
inline int form_of(const AttentionProblem & p, CacheTypes types) {
    return int(types.v) << 3 | graph::bits_of(p.sinks, p.soft_cap != 0, p.page_table);
}

} // namespace ssd::attention
