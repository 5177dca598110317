// A warp's 16 rows of the state, in F32 registers. Lane 4g + q has the value channels 2g and 2g + 1.
//
// Each row is held in a unit of its own, a power of two that keeps it under STATE_RANGE, so that rounding it to F16
// needs no scaling. The unit follows a bound on the row's magnitudes.

#pragma once

#include "arch/scales.cuh"
#include "ops/delta_net/chunked/cuda/operands.cuh"

namespace ssd::delta_net::chunked {

struct State {
    Tile tiles[KEY_TILES];
    float unit[2], bound[2];

    // `rows` are the warp's. NULL stands for zeros.
    SSD_DEVICE explicit State(const float * rows) {
        for_each_pair([&](float & a, float & b, int, int offset) {
            const float2 pair = rows ? *reinterpret_cast<const float2 *>(rows + offset) : float2{};
            a = pair.x, b = pair.y;
        });
        float inverse[2];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            inverse[r] = set_bound(r, max_magnitude(tiles, r));
        }
        SSD_UNROLL
        for (Tile & tile : tiles) {
            tile = scale_rows(tile, inverse);
        }
    }

    SSD_DEVICE void store(float * rows) {
        for_each_pair([&](float a, float b, int r, int offset) {
            *reinterpret_cast<float2 *>(rows + offset) = {a * unit[r], b * unit[r]};
        });
    }

    // Returns the inverse of the new unit. The caller rescales the row.
    SSD_DEVICE float set_bound(int r, float value) {
        const Scale scale(value);
        bound[r] = value;
        unit[r] = scale.value() / STATE_RANGE;
        return scale.inverse() * STATE_RANGE;
    }

    // A bound that only adds up what is written grows without end, as the rule also erases. The floor keeps the ratio
    // of two units finite.
    SSD_DEVICE void tighten_bounds() {
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            bound[r] = fmaxf(max_magnitude(tiles, r), 1) * unit[r];
        }
    }

  private:
    template <class F> SSD_DEVICE void for_each_pair(F f) {
        SSD_UNROLL
        for (int i = 0; i < 4 * KEY_TILES; ++i) {
            const int n = i / 4, r = i % 2, half = i / 2 % 2;
            f(tiles[n](r, 2 * half), tiles[n](r, 2 * half + 1), r,
              (2 * lane_row() + r) * HEAD_DIM + n * TILE + 8 * half + lane() % 4 * 2);
        }
    }
};

} // namespace ssd::delta_net::chunked
