// Decode attention's proof. It throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/attention/decode/plan.h"

namespace ssd::attention {

void prove(graph::Target & target, const AttentionProblem & problem, const Plan & plan, CacheTypes types);

} // namespace ssd::attention
