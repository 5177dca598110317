// The proofs of scans and mixers. Each throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/mamba2/scan/plan.h"
#include "ops/mamba2/short_mixer/problem.h"
#include "recurrent/finish.h"

namespace ssd::mixer {
void prove(graph::Target & target, const FinishProblem & problem);
} // namespace ssd::mixer

namespace ssd::scan {
constexpr int PROOF_TOKENS = 273; // more chunks than a block has stages, and a short one

void prove(graph::Target & target, const ScanProblem & problem, const ScanPlan & plan);
} // namespace ssd::scan

namespace ssd::short_mixer {
void prove(graph::Target & target, const Problem & problem);
} // namespace ssd::short_mixer
