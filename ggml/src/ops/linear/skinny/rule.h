// What the rule for skinny products shares with those for short mixers and attention.

#pragma once

#include "graph/rule.h"
#include "matmul/problem.h"

namespace ssd::skinny {

// No everyday reason, setting or tuning record leaves the node at `position` to the host.
bool would_take(const graph::Survey & survey, int position);

// Adds the product at `position` to `take` as a matvec, which reads `activations` in place of its operand. Throws a
// Mismatch or an Error where it cannot.
graph::Take continue_take(const graph::Survey & survey, graph::Take take, int position,
                          const matmul::Activations & activations);

} // namespace ssd::skinny
