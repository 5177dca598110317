// Multiplies a chunk's tiles by a factor for each token.

#pragma once

#include "arch/scales.cuh"
#include "ops/mamba2/scan/cuda/fused/launch.cuh"

namespace ssd::cuda::fused {

// This lane's values of one of a stage's rows of factors.
class Factors {
  public:
    SSD_DEVICE explicit Factors(const float * row) {
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            of_tile[i] = Quad::at(row + i * TILE + lane_column());
        }
    }

    SSD_DEVICE void apply(Tile (&out)[CHUNK_TILES], const Tile (&in)[CHUNK_TILES]) const {
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            out[i] = make_tile([&](int r, int j) { return in[i](r, j) * of_tile[i][j]; });
        }
    }

  private:
    Quad of_tile[CHUNK_TILES];
};

// The chunk's u, rounded, and the unit of each row of its product with the masked matrix.
template <int TERMS>
SSD_DEVICE void round_u(Fragment<TERMS> (&u)[CHUNK_TILES], float (&unit)[2], const Tile (&x)[CHUNK_TILES],
                        const Factors & factors) {
    Tile exact[CHUNK_TILES];
    factors.apply(exact, x);
    Scale scale[2];
    scale_and_round(u, exact, scale, U_RANGE);
    SSD_UNROLL
    for (int r = 0; r < 2; ++r) {
        unit[r] = scale[r].value() * Y_UNIT;
    }
}

} // namespace ssd::cuda::fused
