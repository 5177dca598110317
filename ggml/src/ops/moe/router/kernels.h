// The router's launchers. Each throws an Error when it fails.

#pragma once

#include "ops/moe/router/plan.h"

namespace ssd::router {

// The first launch only reads. The second reads the activations again if they have a norm, and writes all results.
void route(const Problem & problem, const Plan & plan, void * scratch, int ordinal, void * stream);

// The first launch alone, which leaves out a norm's divisor and the biases. Plan::scratch_bytes says how they lie.
void find_logits(const Problem & problem, const Plan & plan, float * logits, int ordinal, void * stream);

} // namespace ssd::router
