// The state of a compute warp's 16 channels, which stays in its registers in units of scale / STATE_RANGE.

#pragma once

#include "cuda/fused/pipeline.cuh"
#include "cuda/scales.cuh"

namespace ssd::cuda::fused {

// `rows` points at the warp's first channel. Without ALIGNED it may be aligned to less than 16 bytes.
template <class Engine, bool ALIGNED> class State {
    static constexpr int N = Engine::STATE_TILES;

  public:
    Tile tiles[N];

    // NULL stands for zeros.
    SSD_DEVICE explicit State(const float * rows) {
        if (!rows) {
            SSD_UNROLL
            for (Tile & tile : tiles) {
                tile = {};
            }
        } else if (ALIGNED || __builtin_expect(is_aligned(rows, 16), true)) {
            SSD_UNROLL
            for (int i = 0; i < 2 * N; ++i) {
                tiles[i % N].set_row(i / N, Quad::at(rows + own() + i * TILE));
            }
        } else {
            SSD_UNROLL
            for (int k = 0; k < N; ++k) {
                tiles[k] = make_tile([&](int r, int j) { return rows[own() + (r * N + k) * TILE + j]; });
            }
        }
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            scale[r] = Scale(bound[r] = max_magnitude(tiles, r));
        }
        const float factor[2] = {scale[0].inverse() * STATE_RANGE, scale[1].inverse() * STATE_RANGE};
        SSD_UNROLL
        for (Tile & tile : tiles) {
            tile = scale_rows(tile, factor);
        }
    }

    SSD_DEVICE float scale_of(int r) const { return scale[r].value(); }

    SSD_DEVICE void store(float * rows) const {
        const float unit[2] = {scale_of(0) * (1 / STATE_RANGE), scale_of(1) * (1 / STATE_RANGE)};
        float * const to = rows + own();
        if (ALIGNED || __builtin_expect(is_aligned(rows, 16), true)) {
            SSD_UNROLL
            for (int i = 0; i < 2 * N; ++i) {
                scale_rows(tiles[i % N], unit).row(i / N).store(to + i * TILE);
            }
        } else {
            SSD_UNROLL
            for (int i = 0; i < 8 * N; ++i) {
                const int r = i / 4 / N;
                to[i / 4 * TILE + i % 4] = tiles[i / 4 % N](r, i % 4) * unit[r];
            }
        }
    }

    SSD_DEVICE void update(Engine & engine, const Tile (&x)[CHUNK_TILES], const typename Engine::Operands & stage) {
        Tile v[CHUNK_TILES];
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            v[i] = scale_columns(x[i], stage.factors.v + i * TILE);
        }
        const float decay = stage.factors.chunk_decay();
        float factor[2];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            if constexpr (sizeof(typename Engine::Left) > sizeof(Fragment<1>)) {
                // The running bound loosens over a long sequence, until the low term of v would be subnormal.
                bound[r] = max_magnitude(tiles, r) * (1 / STATE_RANGE) * scale_of(r);
            }
            bound[r] = next_bound(bound[r], decay, sum_of_magnitudes(v, r));
            const Scale next(bound[r]);
            factor[r] = decay * scale_of(r) * next.inverse();
            scale[r] = next;
        }
        typename Engine::Left rounded[CHUNK_TILES];
        round_rows(rounded, v, scale, V_RANGE);
        engine.update(tiles, factor, rounded, stage);
    }

  private:
    SSD_DEVICE static int own() { return 2 * lane_row() * N * TILE + lane_column(); }

    float bound[2]; // on the magnitudes in each of this lane's rows
    Scale scale[2];
};

} // namespace ssd::cuda::fused
