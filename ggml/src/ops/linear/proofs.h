// The proofs of dense products. Each throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "matmul/plan.h"

namespace ssd::projection {
void prove(graph::Target & target, const matmul::Problem & problem, const matmul::Plan & plan);

// Of two products on wgmma with a squared ReLU between them, where the first writes the operands of the second.
void prove_handover(graph::Target & target, const matmul::Problem & giver);
} // namespace ssd::projection

namespace ssd::skinny {
// Of one product, or of several that run together on the same activations.
void prove(graph::Target & target, const std::vector<matmul::Problem> & problems,
           const std::vector<matmul::Plan> & plans);
} // namespace ssd::skinny
