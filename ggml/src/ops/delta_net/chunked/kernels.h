// The chunked delta rule's launcher.

#pragma once

#include "ops/delta_net/chunked/plan.h"

namespace ssd::delta_net::chunked {

// Queues two launches for each segment, and one for a norm. Throws an Error when it fails.
//
// The states and the histories may be written into the caches that they are read from, whatever the ids. They and `out`
// overlap no other input. With several sequences and no ids, state_out is state_in or lies apart from it. The norm runs
// last, so its output may lie over q, k, v, g and beta, and may be `out` or z.
void run(const Problem & problem, const Plan & plan, void * scratch, int ordinal, void * stream);

} // namespace ssd::delta_net::chunked
