// The hand-over: a product on wgmma applies a squared ReLU and writes the next product's F16 operands, where its own
// F32 results would have gone.
//
// A token's scale depends on all its values, of which a warp has only a strip: the 16 that one wgmma will read. So each
// strip is scaled on its own, and its largest value is noted. Strips within F16's range all have a scale of 1, so
// settle_operands() has few to bring to their token's scale.

#pragma once

#include "arch/rows.cuh"
#include "matmul/cuda/gemm/operands.cuh"

namespace ssd::matmul::gemm {

constexpr int NOTED_TOKENS = 8; // whose largest values lie side by side

// The top half of an F32 that is not negative, which orders them as integers.
using Largest = uint16_t;

// What a strip or a token is multiplied by.
SSD_DEVICE float factor_for(uint32_t largest) {
    const float value = __uint_as_float(largest << 16);
    return largest == 0 || needs_no_scale(value) ? 1 : Scale(value).inverse() * F16_RANGE;
}

// Of a token whose number NOTED_TOKENS divides.
SSD_DEVICE Largest * largest_of(const Handover & handover, int token, int strip, int n_step) {
    return handover.largest + int64_t(token) * n_step * STRIPS + strip * NOTED_TOKENS;
}

// The first of a thread's two rows within its block, such that warp w has strip w, and lane row g its place g.
SSD_DEVICE int row_in_strip(int warp) { return lane_row() / 2 * (STEP / 4) + warp * 4 + lane_row() % 2 * 2; }

// For a warp. Sum 4n + 2r + j is the thread's row r, and token 8n + 2q + j. Those of rows past the last are not used.
template <int N>
SSD_DEVICE void hand_over(const float (&sums)[N], bool has_rows, const Handover & handover, int first_token, int strip,
                          int n_step) {
    const int q = lane() % 4;
    Largest * const noted = largest_of(handover, first_token, strip, n_step) + 2 * q;
    char * const first = handover.tiles + tiled_offset(first_token + lane_row(), strip, q % 2, n_step) + q / 2 * 8;
    SSD_UNROLL
    for (int n = 0; n < N / 4; ++n) {
        float v[4];
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            const float sum = sums[4 * n + i];
            v[i] = has_rows && sum > 0 ? sum * sum : 0;
        }
        uint32_t largest = __byte_perm(__float_as_uint(fmaxf(v[0], v[2])), __float_as_uint(fmaxf(v[1], v[3])), 0x7632);
        SSD_UNROLL
        for (int distance = 4; distance < WARP; distance *= 2) {
            largest = __vmaxu2(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        }
        ptx::store_word(noted + n * NOTED_TOKENS * n_step * STRIPS, largest, lane_row() == 0);

        const float factors[2] = {factor_for(largest & 0xffff), factor_for(largest >> 16)};
        const auto row = [&](int r) {
            return ptx::transpose_matrix(round_pair<GGML_SSD_F16>(v[2 * r] * factors[0], v[2 * r + 1] * factors[1]));
        };
        const uint32_t even = row(0), odd = row(1);
        const uint32_t other = __shfl_xor_sync(ALL_LANES, q % 2 ? even : odd, 1);
        *reinterpret_cast<uint2 *>(first + tiled_offset(8 * n, 0, 0, n_step)) =
            q % 2 ? uint2{other, odd} : uint2{even, other};
    }
}

} // namespace ssd::matmul::gemm
