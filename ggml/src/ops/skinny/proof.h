// The proofs of the skinny products. Each throws a Mismatch where its kernel is wrong.

#pragma once

#include "graph/target.h"
#include "ops/skinny/matvec_plan.h"
#include "ops/skinny/plan.h"

namespace ssd::skinny {

void prove(graph::Target & target, const Activations & activations, const Product & product, const Plan & plan);
void prove(graph::Target & target, const Activations & activations, const Product & product, const MatvecPlan & plan);

} // namespace ssd::skinny
