// What the fused path supports, and how it spreads a scan over the SMs.

#pragma once

#include "plan/scan.h"

namespace ssd::fused {

// Why it cannot run this problem, or NULL.
const char * obstacle(const ScanProblem & problem, int n_term, const ggml_ssd_device & device);

// Without `native`, Hopper gets the form that other cards run.
FusedShape choose_shape(const ScanProblem & problem, int n_term, bool native, const ggml_ssd_device & device);

std::string describe(const ScanProblem & problem, const FusedShape & shape);

} // namespace ssd::fused
