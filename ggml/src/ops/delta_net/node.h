// The host's GATED_DELTA_NET node. Its result is the output of every token, and then the snapshots.

#pragma once

#include "graph/nodes.h"
#include "ops/delta_net/problem.h"

namespace ssd::delta_net {

enum Operand { Q, K, V, G, BETA, STATE, OPERANDS };

inline int64_t tokens_of(const graph::Tensor & node) { return node.src[V] ? node.src[V]->ne[2] : 0; } // of a sequence

// Each throws a Mismatch for a form that it does not know. `sizes` are [channel, head, token, sequence].
Heads heads_of(const graph::Tensor & tensor, const graph::Sizes & sizes);
Problem problem_of(const graph::Tensor & node);

} // namespace ssd::delta_net
