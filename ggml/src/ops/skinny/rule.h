// What the rule for skinny products shares with those for skinny experts and short mixers.

#pragma once

#include "graph/rule.h"
#include "ops/projection/problem.h"

namespace ssd::skinny {

// The kernel reads weights while earlier launches run, so they must be no node's result, and no part of a cache.
inline bool has_constant_weights(const graph::Nodes & nodes, const graph::Tensor & node) {
    return node.src[0]->op == nodes.words.none && !node.src[0]->view_src;
}

// The everyday reasons to leave a MUL_MAT or a MUL_MAT_ID to the host, or NULL.
const char * obstacle(const graph::Tensor & node);

// None of those, and no setting or tuning record, leaves the node at `position` to the host.
bool would_take(const graph::Survey & survey, int position);

// Adds the product at `position` to `take` as a matvec, which reads `activations` in place of its operand. Throws a
// Mismatch or an Error where it cannot.
graph::Take continue_take(const graph::Survey & survey, graph::Take take, int position,
                          const Activations & activations);

} // namespace ssd::skinny
