// The sampler's launcher. It throws an Error when it fails.

#pragma once

#include "ops/sampler/plan.h"

namespace ssd::sampler {

// The first launch reads all inputs, and the second writes all results.
void sample(const Problem & problem, const Plan & plan, void * scratch, int ordinal, void * stream);

} // namespace ssd::sampler
