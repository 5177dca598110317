// The launchers of each path. The device is current and `scratch` is aligned.

#pragma once

#include "plan/scan.h"

#include <cuda_runtime.h>

namespace ssd::cuda {

namespace fused {
void scan(const ScanProblem & problem, const ScanPlan & plan, char * scratch, cudaStream_t stream);
}

namespace gemm {
void scan(const ScanProblem & problem, const ScanPlan & plan, char * scratch, int ordinal, cudaStream_t stream);
}

} // namespace ssd::cuda
