// What the fused path supports, and how it spreads a scan over the SMs.

#pragma once

#include "ops/mamba2/scan/plan.h"

namespace ssd::fused {

// Why it cannot run this problem, or NULL.
const char * obstacle(const ScanProblem & problem, int n_term, const Card & card);

// Without `native`, Hopper gets the form that other cards run.
FusedShape choose_shape(const ScanProblem & problem, int n_term, bool native, const Card & card);

std::string describe(const ScanProblem & problem, const FusedShape & shape);

} // namespace ssd::fused
