// The scan's launchers. Each throws an Error when it fails.

#pragma once

#include "ops/mamba2/scan/plan.h"

namespace ssd::cuda {

// Loads what a plan needs besides scratch, so that nothing is found missing once work is queued.
void require(const ScanPlan & plan, int ordinal);

void scan(const ScanProblem & problem, const ScanPlan & plan, void * scratch, int ordinal, void * stream);

} // namespace ssd::cuda
