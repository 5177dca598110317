// The order of a row of operands, which is BF16 and padded with zeros to whole steps.
//
// The lane with quarter q decodes the columns 32q to 32q + 31 of a step, and gives four of them to each of its eight
// products. So column 32q + 4s + 2h + j lies at position 16s + 8h + 2q + j.

#pragma once

#include "arch/tiles.cuh"
#include "ops/experts/kernels.h"
#include "runtime/cuda/launching.h"
#include "runtime/scratch.h"

#include <cuda_bf16.h>

namespace ssd::experts {

using namespace cuda;

SSD_DEVICE uint32_t to_bf16(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t &>(pair);
}

template <class T> T * in_scratch(const Launch & launch, int64_t offset) {
    return reinterpret_cast<T *>(align_scratch(launch.scratch) + offset);
}

inline Grid grid_of(const Launch & launch, int64_t n_block, int n_thread, int shared_bytes = 0) {
    return {dim3(unsigned(n_block)), n_thread, shared_bytes, static_cast<cudaStream_t>(launch.stream),
            launch.plan.dependent_launch};
}

} // namespace ssd::experts
