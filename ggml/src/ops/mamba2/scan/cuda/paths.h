// The launchers of each path. The device is current and `scratch` is aligned.

#pragma once

#include "ops/mamba2/scan/plan.h"

#include <cuda_runtime.h>

namespace ssd::cuda {

void zero_padding(const ScanProblem & problem, cudaStream_t stream);

namespace fused {
// Each d_state is compiled in a file of its own.
template <int D_STATE>
void scan(const ScanProblem & problem, const ScanPlan & plan, char * scratch, cudaStream_t stream);
} // namespace fused

namespace gemm {
void scan(const ScanProblem & problem, const ScanPlan & plan, char * scratch, int ordinal, cudaStream_t stream);
}

} // namespace ssd::cuda
