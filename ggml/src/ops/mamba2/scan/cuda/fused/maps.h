// The tensor maps by which TMA moves a compute warp's 16 channels of a chunk.

#pragma once

#include "ops/mamba2/scan/problem.h"

#include <cuda.h>

namespace ssd::cuda::fused {

struct Maps {
    CUtensorMap x, z, y;
};

// For a plan in the form TMA. Throws an Error if the driver refuses.
Maps make_maps(const ScanProblem & problem);

} // namespace ssd::cuda::fused
