// What a decode attention saves beside the host's. Pure.

#pragma once

#include "ops/attention/decode/plan.h"

namespace ssd::attention {

// In microseconds on Hopper. A cache that is not plain is quantized.
double estimate_saving(const AttentionProblem & problem, bool is_plain, const Plan & plan);

} // namespace ssd::attention
