// The three products of a chunk, on mma.sync and on wgmma. Left operands are in registers and right ones in a stage.
//
//     read:    carried = state C^T
//     mix:     within  = u masked^T
//     update:  state   = factor state + v B
//
// A product may still be running when its function returns. wait<N>() leaves the newest N running.

#pragma once

#include "arch/ptx/wgmma.cuh"
#include "ops/mamba2/scan/cuda/fused/pipeline.cuh"

namespace ssd::cuda::fused {

template <int D_STATE, int TERMS> struct MmaEngine {
    static constexpr bool ASYNCHRONOUS = false;
    static constexpr int STATE_TILES = D_STATE / TILE;
    using Operands = Stage<D_STATE, TERMS>;
    using Left = Fragment<TERMS>;

    SSD_DEVICE void read(Tile (&carried)[CHUNK_TILES], const Tile (&state)[STATE_TILES], const Operands & stage) {
        const uint32_t C = ptx::shared_address(stage.C);
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            carried[i] = {};
        }
        SSD_UNROLL
        for (int k = 0; k < STATE_TILES; ++k) {
            const Left rounded(state[k]);
            SSD_UNROLL
            for (int i = 0; i < CHUNK_TILES; ++i) {
                multiply_add(carried[i], rounded, C + (k * CHUNK_TILES + i) * OPERAND_TILE_BYTES,
                             Operands::MATRIX_BYTES);
            }
        }
    }

    SSD_DEVICE void mix(Tile (&within)[CHUNK_TILES], Left (&u)[CHUNK_TILES], const Operands & stage) {
        const uint32_t masked = ptx::shared_address(stage.masked);
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            within[i] = {};
        }
        SSD_UNROLL
        for (int k = 0; k < CHUNK_TILES; ++k) {
            SSD_UNROLL
            for (int i = k; i < CHUNK_TILES; ++i) {
                multiply_add(within[i], u[k], masked + causal_index<CHUNK_TILES>(k, i) * OPERAND_TILE_BYTES,
                             Operands::MASKED_BYTES);
            }
        }
    }

    // Tensor cores truncate their sums. The chunk's sum starts from zero, so that this bias never builds up in the
    // state.
    SSD_DEVICE void update(Tile (&state)[STATE_TILES], const float (&factor)[2], Left (&v)[CHUNK_TILES],
                           const Operands & stage) {
        constexpr int BATCH = STATE_TILES % 4 ? 3 : 4; // tiles whose products overlap
        const uint32_t B = ptx::shared_address(stage.B);
        SSD_UNROLL
        for (int first = 0; first < STATE_TILES; first += BATCH) {
            Tile sum[BATCH] = {};
            SSD_UNROLL
            for (int i = 0; i < CHUNK_TILES * BATCH; ++i) {
                const int k = i / BATCH, n = first + i % BATCH;
                multiply_add(sum[n - first], v[k], B + (k * STATE_TILES + n) * OPERAND_TILE_BYTES,
                             Operands::MATRIX_BYTES);
            }
            SSD_UNROLL
            for (int n = first; n < first + BATCH; ++n) {
                state[n] =
                    make_tile([&](int r, int j) { return fmaf(state[n](r, j), factor[r], sum[n - first](r, j)); });
            }
        }
    }

    template <int N_RUNNING, class... Results> SSD_DEVICE void wait(Results &...) {}
};

template <int D_STATE> class WgmmaEngine {
  public:
    static constexpr bool ASYNCHRONOUS = true;
    static constexpr int STATE_TILES = D_STATE / TILE;
    using Operands = Stage<D_STATE, 1>;
    using Left = Fragment<1>;

    SSD_DEVICE void read(Tile (&carried)[CHUNK_TILES], const Tile (&state)[STATE_TILES], const Operands & stage) {
        Left rounded[STATE_TILES];
        SSD_UNROLL
        for (int k = 0; k < STATE_TILES; ++k) {
            rounded[k] = Left(state[k]);
        }
        const uint64_t C = start(rounded, stage.C);
        multiply<false>(carried, rounded[0], C);
        SSD_UNROLL
        for (int k = 1; k < STATE_TILES; ++k) {
            multiply<true>(carried, rounded[k], C + k * CHUNK_TILES * TILE_STEP);
        }
        ptx::wgmma_commit();
    }

    // Products that are running on the same sums must have the same shape, so each tile has its own.
    SSD_DEVICE void mix(Tile (&within)[CHUNK_TILES], Left (&u)[CHUNK_TILES], const Operands & stage) {
        const uint64_t masked = start(u, stage.masked);
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            ptx::wgmma<false>(within[i].v, u[0].word[0], masked + i * TILE_STEP);
        }
        SSD_UNROLL
        for (int k = 1; k < CHUNK_TILES; ++k) {
            SSD_UNROLL
            for (int i = k; i < CHUNK_TILES; ++i) {
                ptx::wgmma<true>(within[i].v, u[k].word[0], masked + causal_index<CHUNK_TILES>(k, i) * TILE_STEP);
            }
        }
        ptx::wgmma_commit();
    }

    SSD_DEVICE void update(Tile (&state)[STATE_TILES], const float (&factor)[2], Left (&v)[CHUNK_TILES],
                           const Operands & stage) {
        scale(state, factor);
        add(state, v, stage);
    }

    // The two steps of an update. The first may overlap a read.
    SSD_DEVICE void scale(Tile (&state)[STATE_TILES], const float (&factor)[2]) {
        SSD_UNROLL
        for (int n = 0; n < STATE_TILES; ++n) {
            state[n] = scale_rows(state[n], factor);
        }
        pin(state);
    }

    SSD_DEVICE void add(Tile (&state)[STATE_TILES], Left (&v)[CHUNK_TILES], const Operands & stage) {
        const uint64_t B = start(v, stage.B);
        SSD_UNROLL
        for (int k = 0; k < CHUNK_TILES; ++k) {
            multiply<true>(state, v[k], B + k * STATE_TILES * TILE_STEP);
        }
        ptx::wgmma_commit();
    }

    template <int N_RUNNING, class... Results> SSD_DEVICE void wait(Results &... results) {
        ptx::wgmma_wait<N_RUNNING>();
        (pin(results), ...);
    }

  private:
    static constexpr int TILE_STEP = OPERAND_TILE_BYTES / 16; // in a descriptor

    template <int N> SSD_DEVICE static void pin(Tile (&tiles)[N]) {
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            ptx::pin(tiles[i].v);
        }
    }

    template <int N> SSD_DEVICE static uint64_t start(Left (&left)[N], const char * right) {
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            ptx::pin(left[i].word[0]);
        }
        ptx::wgmma_fence();
        return ptx::wgmma_descriptor(ptx::shared_address(right));
    }

    template <bool ADD, int N> SSD_DEVICE static void multiply(Tile (&sum)[N], const Left & a, uint64_t b) {
        SSD_UNROLL
        for (int n = 0; n + 4 <= N; n += 4) {
            ptx::wgmma<ADD>(sum[n].v, sum[n + 1].v, sum[n + 2].v, sum[n + 3].v, a.word[0], b + n * TILE_STEP);
        }
        SSD_UNROLL
        for (int n = N - N % 4; n < N; ++n) {
            ptx::wgmma<ADD>(sum[n].v, a.word[0], b + n * TILE_STEP);
        }
    }
};

} // namespace ssd::cuda::fused
