// Activations as an engine's right operand: their range, their rounding and their places.
//
// The lane with quarter q decodes the columns 32q to 32q + 31 of a step, and gives four of them to each of the step's
// eight products. So in Encoding::F16_STEPS and BF16_STEPS, column 32q + 4s + 2h + j lies at position 16s + 8h + 2q +
// j.

#pragma once

#include "arch/ptx/math.cuh"
#include "arch/rows.cuh"
#include "arch/scales.cuh"
#include "matmul/cuda/job.h"
#include "weights/codes.cuh"

namespace ssd::matmul {

// In shared memory a step is two *panels*. Each has a *line* for every token, with half of the token's step.
constexpr int LINE_BYTES = STEP, STEP_PRODUCTS = STEP / TILE;

// Of a 16-byte piece within its line, by the 128-byte swizzle: eight lines then hit every bank.
template <class T> SSD_DEVICE constexpr T swizzled(T line, T piece) { return (piece ^ line % 8) * 16; }

SSD_DEVICE bool needs_no_scale(float largest) { return largest >= 0x1p-7f && largest <= 0x1p15f; }

// In Encoding::F16_TILES a lane gives its four columns in the order 0, 2, 1, 3. So strip s has the even ones in its
// first 16 bytes and the odd ones in its second, each at 4q. Four strips make a line.
SSD_DEVICE int64_t tiled_offset(unsigned token, unsigned strip, int half, int n_step) {
    using gemm::TILE_TOKENS;
    const int64_t panel = int64_t(token / TILE_TOKENS) * n_step * 2 + strip / 4;
    return (panel * TILE_TOKENS + token % TILE_TOKENS) * LINE_BYTES + swizzled(token, strip % 4 * 2 + half);
}

// Stores a lane's even and odd pair of a strip. It swaps one with the lane `distance` away, whose quarter is next to
// its own, so `to` is in the half q % 2, at q / 2 * 8.
SSD_DEVICE void store_in_strip(char * to, uint32_t even, uint32_t odd, int q, int distance) {
    const uint32_t other = __shfl_xor_sync(ALL_LANES, q % 2 ? even : odd, distance);
    *reinterpret_cast<uint2 *>(to) = q % 2 ? uint2{other, odd} : uint2{even, other};
}

// Each 32 columns of a matvec's token are a *slice*: 16-bit integers, and the value of one unit of them.
struct alignas(16) Slice {
    uint32_t pairs[QUARTER / 2];
    float unit;
};

static_assert(sizeof(Slice) == matvec::SLICE_BYTES && QUARTER == matvec::THREAD_COLUMNS);

// For the slice's four lanes, each with eight values. A NaN or an infinity shows in the unit.
SSD_DEVICE void round_slice(const Quad (&values)[2], Slice * slice, bool exists) {
    constexpr float LARGEST = 32767;
    constexpr float ROUNDER = 0x1.8p23f; // adding it leaves an integer in the low bits
    float bound = 0x1p-111f;
    SSD_UNROLL
    for (int j = 0; j < 8; ++j) {
        bound = ptx::max_or_nan(bound, fabsf(values[j / 4][j % 4]));
    }
    SSD_UNROLL
    for (int distance = 1; distance < 4; distance *= 2) {
        bound = ptx::max_or_nan(bound, __shfl_xor_sync(ALL_LANES, bound, distance));
    }
    const float unit = bound * (1 / LARGEST), factor = ptx::reciprocal(unit);
    const auto bits = [&](int j) { return __float_as_uint(fmaf(values[j / 4][j % 4], factor, ROUNDER)); };
    const auto pair = [&](int j) { return __byte_perm(bits(j), bits(j + 1), 0x5410); };
    if (exists) {
        reinterpret_cast<uint4 *>(slice->pairs)[lane() % 4] = {pair(0), pair(2), pair(4), pair(6)};
        if (lane() % 4 == 0) {
            slice->unit = unit;
        }
    }
}

} // namespace ssd::matmul
