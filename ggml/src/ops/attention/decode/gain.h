// Whether a decode attention is worth taking from the host. Pure.

#pragma once

#include "ops/attention/decode/plan.h"

namespace ssd::attention {

// How our launches get into the host's graph. A SHARED waypoint is there anyway, for the step after ours.
enum class Entry { SHARED, WAYPOINT, CUT };

// Why the host should keep the node, or NULL for a net gain. A cache that is not plain is quantized.
const char * why_no_gain(const AttentionProblem & problem, bool is_plain, const Plan & plan, const Card & card,
                         Entry entry);

} // namespace ssd::attention
