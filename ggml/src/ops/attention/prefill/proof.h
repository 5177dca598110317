// Prefill attention's proof. It throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/attention/prefill/plan.h"

namespace ssd::prefill_attention {

void prove(graph::Target & target, const Problem & problem, const Plan & plan);

} // namespace ssd::prefill_attention
