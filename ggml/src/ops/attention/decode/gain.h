// What a decode attention saves beside the host's. Pure.

#pragma once

#include "ops/attention/decode/plan.h"

namespace ssd::attention {

// In microseconds on Hopper. A cache that is not plain is quantized.
double estimate_saving(const AttentionProblem & problem, bool is_plain, const Plan & plan);

// The same with its neighbours, for which the host has this many launches.
double estimate_layer_saving(const AttentionProblem & problem, const Plan & plan, int n_host_launch);

} // namespace ssd::attention
