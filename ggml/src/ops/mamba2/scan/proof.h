// The proof of a scan, with all that a mixer folds into it. It throws a Mismatch where the kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/mamba2/scan/plan.h"

namespace ssd::scan {

constexpr int PROOF_TOKENS = 273; // more chunks than a block has stages, and a short one

void prove(graph::Target & target, const ScanProblem & problem, const ScanPlan & plan);

} // namespace ssd::scan
