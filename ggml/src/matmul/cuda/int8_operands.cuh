// Activations as the int8 engine's operands, in Encoding::INT8_SPANS.
//
// Each 32 columns have signed bytes and an F32 scale, as in the host's Q8_1. They also have their sum in F16, which
// multiplies the weights' minimum. It is the sum after rounding, as the errors of codes and minimum then cancel in
// part.

#pragma once

#include "arch/ptx/math.cuh"
#include "arch/scales.cuh"
#include "matmul/plan.h"
#include "weights/codes.cuh"

namespace ssd::matmul::int8 {

using namespace cuda;

// Adding it to a float leaves an integer in the low bits, and adding its bits to an integer gives a float.
constexpr float ROUNDER = 0x1.8p23f;
constexpr int ROUNDER_BITS = 0x4b400000;

// What a line is divided by, so that its sums are within F16's range.
SSD_DEVICE float line_scale(float largest) { return Scale(largest).value() * (QUARTER / F16_RANGE); }

class Operands {
  public:
    SSD_DEVICE Operands(char * data, int n_line, int n_column)
        : data(data), n_line(n_line), first_scale(ceil_div(n_column, SPAN) * SPAN * n_line),
          first_sum(first_scale + first_scale / PANEL * SCALE_BYTES) {}

    // The offsets of line 0's. All are within scratch's 255 MB.
    SSD_DEVICE uint32_t codes(unsigned panel) const { return panel * n_line * PANEL; }
    SSD_DEVICE uint32_t scales(unsigned panel) const { return first_scale + panel * n_line * SCALE_BYTES; }
    SSD_DEVICE uint32_t sums(unsigned panel) const { return first_sum + panel / PANELS * n_line * SUM_BYTES; }

    // For a warp, whose lanes have the quads of a step. A NaN or an infinity shows in its scale.
    SSD_DEVICE void store(const Quad & quad, float factor, int line, unsigned column) const {
        constexpr float LARGEST = 127;
        const Quad v = make_quad([&](int j) { return quad[j] * factor; });
        uint32_t bound = __float_as_uint(0x1p-80f); // as integers, NaNs are the largest
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            bound = greater(bound, __float_as_uint(fabsf(v[j])));
        }
        SSD_UNROLL
        for (int distance = 1; distance < QUARTER / 4; distance *= 2) {
            bound = greater(bound, __shfl_xor_sync(ALL_LANES, bound, distance));
        }
        const float scale = __uint_as_float(bound) * (1 / LARGEST), inverse = ptx::reciprocal(scale);
        const auto bits = [&](int j) { return __float_as_uint(fmaf(v[j], inverse, ROUNDER)); };
        const auto pair = [&](int j) { return __byte_perm(bits(j), bits(j + 1), 0x40); };
        uint32_t sum = bits(0) + bits(1) + bits(2) + bits(3) - 4u * ROUNDER_BITS;
        SSD_UNROLL
        for (int distance = 1; distance < QUARTER / 4; distance *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
        const unsigned panel = column / PANEL;
        *reinterpret_cast<uint32_t *>(data + codes(panel) + line * PANEL + column % PANEL) =
            __byte_perm(pair(0), pair(2), 0x5410);
        if (column % QUARTER == 0) {
            reinterpret_cast<float *>(data + scales(panel) + line * SCALE_BYTES)[column % PANEL / QUARTER] = scale;
            reinterpret_cast<__half *>(data + sums(panel) + line * SUM_BYTES)[column % SPAN / QUARTER] =
                __half(float(int(sum)) * scale);
        }
    }

    char * data;

  private:
    uint32_t n_line, first_scale, first_sum;
};

} // namespace ssd::matmul::int8
