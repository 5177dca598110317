// The proof of skinny experts. It throws a Mismatch where their kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/moe/skinny_experts/plan.h"

namespace ssd::skinny_experts {

void prove(graph::Target & target, const Problem & problem, const Plan & plan);

} // namespace ssd::skinny_experts
