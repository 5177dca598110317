// The short mixer's launcher. It throws an Error when it fails.

#pragma once

#include "ops/delta_net/short_delta_net/plan.h"

namespace ssd::short_delta_net {

// `tickets` are the stream's: see graph::Resources.
void mix(const Problem & problem, const Plan & plan, void * scratch, unsigned * tickets, int ordinal, void * stream);

} // namespace ssd::short_delta_net
