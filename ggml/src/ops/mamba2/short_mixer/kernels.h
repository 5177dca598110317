// The short mixer's launcher. It throws an Error when it fails.

#pragma once

#include "ops/mamba2/short_mixer/plan.h"

namespace ssd::short_mixer {

// `tickets` are the stream's: see graph::Resources.
void mix(const Problem & problem, const Plan & plan, void * scratch, unsigned * tickets, int ordinal, void * stream);

} // namespace ssd::short_mixer
