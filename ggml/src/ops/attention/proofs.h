// The proofs of decode and prefill attention. Each throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/attention/decode/plan.h"
#include "ops/attention/prefill/plan.h"
#include "ops/attention/preparation.h"

namespace ssd::attention {
void prove(graph::Target & target, const AttentionProblem & problem, const Plan & plan, CacheTypes types,
           const Preparation * preparation);
} // namespace ssd::attention

namespace ssd::prefill_attention {
void prove(graph::Target & target, const Problem & problem, const Plan & plan,
           const attention::Preparation * preparation);
} // namespace ssd::prefill_attention
