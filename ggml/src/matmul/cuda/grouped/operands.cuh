// The order of a row of operands, which is BF16 and padded with zeros to whole steps.
//
// The lane with quarter q decodes the columns 32q to 32q + 31 of a step, and gives four of them to each of its eight
// products. So column 32q + 4s + 2h + j lies at position 16s + 8h + 2q + j.

#pragma once

#include "arch/tiles.cuh"
#include "matmul/cuda/loops.h"
#include "runtime/cuda/launching.h"

#include <cuda_bf16.h>

namespace ssd::matmul::grouped {

using namespace cuda;

SSD_DEVICE uint32_t to_bf16(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t &>(pair);
}

inline Grid grid_of(const Layout & l, const Context & c, int64_t n_block, int n_thread, int shared_bytes = 0) {
    return {dim3(unsigned(n_block)), n_thread, shared_bytes, static_cast<cudaStream_t>(c.stream), l.dependent_launch};
}

// Sorts the assignments by expert, into scratch. It also makes the operands there, unless they are handed over, and
// keeps the router's weights, whose memory the sum may be given.
void route(const Problem & problem, const Layout & layout, int tile_tokens, const Context & context);

} // namespace ssd::matmul::grouped
