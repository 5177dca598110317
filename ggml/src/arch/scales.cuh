// Exact scaling that keeps every operand within F16's range, whatever the inputs' magnitudes.
//
// Each row of an operand has a scale, a power of two above its magnitudes, and is stored as value / scale * 2^RANGE.
// The scale of B's row goes into that token's u and v. So a product is right once it is multiplied by its rows' scales:
//
//     state += v B          2^8 * 2^7          = 2^15, as the state's scale bounds the sum of |v|
//     masked = C B^T / 2^7  2^7 * 2^7 * N / 2^7 <= 2^15 up to d_state 256; see gram_factor()
//     y = state C + u masked, both in units of 2^-22

#pragma once

#include "arch/tiles.cuh"

namespace ssd::cuda {

constexpr float BC_RANGE = 0x1p7f;
constexpr float V_RANGE = 0x1p8f;
constexpr float U_RANGE = 0x1p15f;
constexpr float STATE_RANGE = V_RANGE * BC_RANGE;
constexpr float Y_UNIT = 1 / (STATE_RANGE * BC_RANGE);

// How much smaller than 2^7 the masked matrix's unit must be for this d_state.
SSD_ANYWHERE constexpr float gram_excess(int d_state) {
    float excess = 1;
    for (int n = 256; n < d_state; n *= 2) {
        excess *= 2;
    }
    return excess;
}

SSD_ANYWHERE constexpr float gram_factor(int d_state) { return 1 / (BC_RANGE * gram_excess(d_state)); }

constexpr float LARGEST_BOUND = 0x1p125f;
constexpr float F16_RANGE = 0x1p13f; // for a product's activations; it leaves room for magnitudes above LARGEST_BOUND

class Scale {
  public:
    Scale() = default;

    // The limits keep RANGE / scale finite and normal. NaN gets a scale, and stays NaN.
    SSD_DEVICE explicit Scale(float bound) {
        bits = (__float_as_uint(fminf(fmaxf(bound, 0x1p-111f), LARGEST_BOUND)) & EXPONENT) + EXPONENT_UNIT;
    }

    SSD_DEVICE float value() const { return __uint_as_float(bits); }
    SSD_DEVICE float inverse() const { return __uint_as_float(254 * EXPONENT_UNIT - bits); }

  private:
    static constexpr uint32_t EXPONENT = 0x7f800000, EXPONENT_UNIT = 0x00800000;
    uint32_t bits;
};

// The state's magnitudes after a chunk are at most this.
SSD_DEVICE float next_bound(float bound, float decay, float sum_of_v) {
    return fminf(fmaf(bound, decay, sum_of_v), LARGEST_BOUND);
}

// Rounds tiles that lie side by side, each row by its own scale.
template <int TERMS, int N>
SSD_DEVICE void round_rows(Fragment<TERMS> (&out)[N], const Tile (&tiles)[N], const Scale (&scale)[2], float range) {
    const float factor[2] = {scale[0].inverse() * range, scale[1].inverse() * range};
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        out[i] = Fragment<TERMS>(scale_rows(tiles[i], factor));
    }
}

// The same, with scales from the rows' largest magnitudes.
template <int TERMS, int N>
SSD_DEVICE void scale_and_round(Fragment<TERMS> (&out)[N], const Tile (&tiles)[N], Scale (&scale)[2], float range) {
    SSD_UNROLL
    for (int r = 0; r < 2; ++r) {
        scale[r] = Scale(max_magnitude(tiles, r));
    }
    round_rows(out, tiles, scale, range);
}

} // namespace ssd::cuda
