// A small attention for the proofs of decode and prefill, and its plain reference.

#pragma once

#include "graph/proof.h"
#include "ops/attention/preparation.h"
#include "ops/attention/problem.h"

namespace ssd::attention {

// It has one sequence and one KV head, a causal mask, and the head dim, sinks, soft cap, table and gate of `like`. With
// `prepared_like`, its queries and their own keys and values come from a preparation of that form.
struct Sample {
    Sample(graph::Rig & rig, const AttentionProblem & like, CacheTypes types, const Preparation * prepared_like,
           int n_query, int n_head);

    AttentionProblem problem;
    Preparation preparation{};
    std::vector<float> exact;
};

// What sets one such attention apart from another, for graph::Kernel::variant.
inline int form_of(const AttentionProblem & p, CacheTypes types, const Preparation * preparation) {
    const int form = int(types.v) << 4 | graph::bits_of(p.sinks, p.soft_cap != 0, p.page_table, p.gate.data);
    if (!preparation) {
        return form;
    }
    const auto & [q, k, v] = preparation->sources;
    const Rope & rope = preparation->rope;
    return (form << 8 | rope.n_pair) << 6 |
           graph::bits_of(q.norm, k.norm, q.rotates, k.rotates, rope.is_interleaved, rope.divisors);
}

} // namespace ssd::attention
