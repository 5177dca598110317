// The proofs of a projection's kernels. Each throws a Mismatch where its kernel is wrong.

#pragma once

#include "graph/target.h"
#include "ops/projection/plan.h"

namespace ssd::projection {

void prove(graph::Target & target, const Activations & activations, const Product & product, const Plan & plan);

// Of two products on wgmma with a squared ReLU between them, where the first writes the operands of the second.
void prove_handover(graph::Target & target, const Product & giver, int n_column);

} // namespace ssd::projection
