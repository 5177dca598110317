// The state of a compute warp's 16 channels, which stays in its registers in units of scale / STATE_RANGE.

#pragma once

#include "ops/mamba2/scan/cuda/fused/factors.cuh"
#include "ops/mamba2/scan/cuda/fused/pipeline.cuh"

namespace ssd::cuda::fused {

// Bounds the magnitudes in each of this lane's rows, from the inputs alone.
class StateBound {
  public:
    float bound[2];
    Scale scale[2];

    SSD_DEVICE void set(int r, float magnitude) { scale[r] = Scale(bound[r] = magnitude); }

    // Moves on by a chunk. The next state is `factor` state + `v` B, in the units of the new scale.
    template <int TERMS>
    SSD_DEVICE void advance(Fragment<TERMS> (&v)[CHUNK_TILES], float (&factor)[2], const Tile (&x)[CHUNK_TILES],
                            const Factors & factors, float decay) {
        Tile exact[CHUNK_TILES];
        factors.apply(exact, x);
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const float before = scale[r].value();
            set(r, next_bound(bound[r], decay, sum_of_magnitudes(exact, r)));
            factor[r] = decay * before * scale[r].inverse();
        }
        round_rows(v, exact, scale, V_RANGE);
    }
};

// Without ALIGNED a state in memory may be aligned to less than 16 bytes.
template <int D_STATE, bool ALIGNED> class State : public StateBound {
    static constexpr int N = D_STATE / TILE;

  public:
    Tile tiles[N];

    SSD_DEVICE State(const ScanProblem & p, const Work & work, int warp)
        : p(p), work(work), start(work.channel(warp) * D_STATE) {
        const float * rows =
            work.begin > 0 ? p.snapshot(0, work.seq.index, work.head) : p.first_state(work.seq.index, work.head);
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
            set(r, max_magnitude(tiles, r));
        }
        const float factor[2] = {scale[0].inverse() * STATE_RANGE, scale[1].inverse() * STATE_RANGE};
        SSD_UNROLL
        for (Tile & tile : tiles) {
            tile = scale_rows(tile, factor);
        }
    }

    SSD_DEVICE float scale_of(int r) const { return scale[r].value(); }

    // Snapshot 0 is the last state, or the one that the next segment starts from.
    SSD_DEVICE void store(int snapshot) const {
        const float unit[2] = {scale_of(0) * (1 / STATE_RANGE), scale_of(1) * (1 / STATE_RANGE)};
        float * const to = p.snapshot(snapshot, work.seq.index, work.head) + own();
        if (ALIGNED || __builtin_expect(is_aligned(to, 16), true)) {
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

    // The running bound loosens over a long sequence, until a second term of v would be subnormal.
    SSD_DEVICE void tighten_bound() {
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            bound[r] = max_magnitude(tiles, r) * (1 / STATE_RANGE) * scale_of(r);
        }
    }

    // Calls run(c) for each chunk from `c` on, and stores all snapshots but 0. That code stays out of the inner loop.
    template <bool HAS_SNAPSHOTS, class F> SSD_DEVICE void for_each_chunk(int c, F run) const {
        while (c < work.end) {
            const int stop = HAS_SNAPSHOTS ? lesser(greater(c + 1, work.seq.n_body_chunk), work.end) : work.end;
            do {
                run(c);
            } while (++c < stop);
            if (const int snapshot = work.seq.chunk(c - 1).snapshot; HAS_SNAPSHOTS && snapshot > 0) {
                store(snapshot);
            }
        }
    }

  private:
    SSD_DEVICE int own() const { return start + 2 * lane_row() * D_STATE + lane_column(); }

    const ScanProblem & p;
    const Work & work;
    const int start;
};

} // namespace ssd::cuda::fused
