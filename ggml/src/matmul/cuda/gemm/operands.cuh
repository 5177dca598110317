// Activations as F16 operands: their range, and their places in Encoding::F16_TILES.

#pragma once

#include "arch/ptx/copy.cuh"
#include "arch/scales.cuh"
#include "matmul/cuda/gemm/slab.h"

namespace ssd::matmul::gemm {

constexpr int LINE_BYTES = STEP; // one token's half of a step

SSD_DEVICE bool needs_no_scale(float largest) { return largest >= 0x1p-7f && largest <= 0x1p15f; }

// In the wgmma kernel, the lane with quarter q gives its columns 4s to 4s + 3 to the step's product s, in the order 0,
// 2, 1, 3. So strip s has the even ones in its first 16 bytes and the odd ones in its second, each at 4q. Four strips
// make a line, whose eighths are swizzled by the token.
SSD_DEVICE int64_t tiled_offset(unsigned token, unsigned strip, int half, int n_step) {
    const int64_t half_step = int64_t(token / TILE_TOKENS) * n_step * 2 + strip / 4;
    return (half_step * TILE_TOKENS + token % TILE_TOKENS) * LINE_BYTES + ((strip % 4 * 2 + half) ^ token % 8) * 16;
}

} // namespace ssd::matmul::gemm
