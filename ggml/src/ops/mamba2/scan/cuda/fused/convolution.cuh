// A mixer's constants for one warp's 16 channels. The warp has no registers for them, so they lie in shared memory.

#pragma once

#include "ops/mamba2/scan/cuda/decay.cuh"
#include "ops/mamba2/scan/cuda/fused/launch.cuh"

namespace ssd::cuda::fused {

class ChannelConstants {
  public:
    // The warp must synchronise before it uses them.
    SSD_DEVICE void load(const ScanProblem & p, int head, int column) {
        if (lane() < TILE) {
            weights[lane()] = Quad::at(p.conv.weights + (column + lane()) * CONV_WIDTH);
            bias[lane()] = p.conv.bias[column + lane()];
        } else if (lane() == TILE) {
            D = p.D[head];
        }
    }

    // The tile of x, from raw(r, j), whose j goes down to -3.
    template <class F> SSD_DEVICE Tile convolve(F raw) const {
        return make_tile([&](int r, int j) {
            const Quad taps = weights[2 * lane_row() + r];
            float sum = bias[2 * lane_row() + r];
            SSD_UNROLL
            for (int tap = 0; tap < CONV_WIDTH; ++tap) {
                sum = fmaf(taps[tap], raw(r, j + tap - CONV_HISTORY), sum);
            }
            return silu(sum);
        });
    }

    SSD_DEVICE float skip_factor() const { return D; }

  private:
    Quad weights[TILE];
    float bias[TILE];
    float D;
};

static_assert(sizeof(ChannelConstants) <= CONSTANT_BYTES);

SSD_DEVICE Tile add_skip(const Tile & y, float D, const Tile & x) {
    return make_tile([&](int r, int j) { return fmaf(D, x(r, j), y(r, j)); });
}

// Four channels of a token that is -3, -2 or -1.
SSD_DEVICE Quad history_values(const ScanProblem & p, int seq, int token, int column) {
    Quad values;
    SSD_UNROLL
    for (int j = 0; j < 4; ++j) {
        values.v[j] = p.conv.before_start(seq, token, column + j);
    }
    return values;
}

} // namespace ssd::cuda::fused
