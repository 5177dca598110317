// The products of a chunk, on mma.sync and on wgmma. Left operands are a warp's 16 value channels, in registers. Right
// ones are in a stage, and are given by their shared addresses.
//
//     read:    sums = state rows^T, for the rows of k or of q
//     mix:     sums = residual M^T
//     update:  sums = residual W, with the low term of W first
//
// start() comes between writing registers and the products that use them. A product may still be running when its
// function returns, and wait<N>() leaves the newest N running.

#pragma once

#include "arch/ptx/wgmma.cuh"
#include "ops/delta_net/chunked/cuda/operands.cuh"

namespace ssd::delta_net::chunked {

struct MmaEngine {
    static constexpr bool EXISTS = HAS_ASYNC_COPIES;

    SSD_DEVICE static void read(Tile (&sums)[TOKEN_TILES], const Fragment<1> (&state)[KEY_TILES], uint32_t rows) {
        clear(sums);
        SSD_UNROLL
        for (int n = 0; n < KEY_TILES * TOKEN_TILES; ++n) {
            const int k = n / TOKEN_TILES, i = n % TOKEN_TILES;
            uint32_t b[4];
            ptx::load_matrices(b, rows + tile_offset<Second::CHANNELS>(i, k));
            add_product(sums[i], state[k].word[0], b);
        }
    }

    SSD_DEVICE static void mix(Tile (&sums)[TOKEN_TILES], const Fragment<1> (&residual)[TOKEN_TILES], uint32_t M) {
        clear(sums);
        SSD_UNROLL
        for (int n = 0; n < TOKEN_TILES * TOKEN_TILES; ++n) {
            multiply_add(sums[n % TOKEN_TILES], residual[n / TOKEN_TILES], M + n * OPERAND_TILE_BYTES, 0);
        }
    }

    SSD_DEVICE static void update(Tile (&sums)[KEY_TILES], const Fragment<1> (&residual)[TOKEN_TILES], uint32_t W) {
        clear(sums);
        SSD_UNROLL
        for (int i = 2 * TOKEN_TILES * KEY_TILES - 1; i >= 0; --i) {
            const int term = i / KEY_TILES / TOKEN_TILES, k = i / KEY_TILES % TOKEN_TILES, n = i % KEY_TILES;
            uint32_t b[4];
            ptx::load_transposed_matrices(b, W + term * sizeof(TokenMatrix) + tile_offset<Second::TOKENS>(k, n));
            add_product(sums[n], residual[k].word[0], b);
        }
    }

    template <class... Registers> SSD_DEVICE static void start(Registers &...) {}
    template <class Registers> SSD_DEVICE static void pin(Registers &) {}
    template <int N_RUNNING, class... Results> SSD_DEVICE static void wait(Results &...) {}

  private:
    template <int N> SSD_DEVICE static void clear(Tile (&tiles)[N]) {
        SSD_UNROLL
        for (Tile & tile : tiles) {
            tile = {};
        }
    }
};

// For a block's first four warps.
struct WgmmaEngine {
    static constexpr bool EXISTS = ptx::HAS_WGMMA;

    SSD_DEVICE static void read(Tile (&sums)[TOKEN_TILES], const Fragment<1> (&state)[KEY_TILES], uint32_t rows) {
        const uint64_t first = ptx::wgmma_swizzled_descriptor(rows);
        ptx::wgmma_first(flat(sums), state[0].word[0], first);
        SSD_UNROLL
        for (int k = 1; k < KEY_TILES; ++k) {
            ptx::wgmma_add<false>(flat(sums), state[k].word[0], first + TokenMatrix::offset(0, k * TILE) / STEP);
        }
        ptx::wgmma_commit();
    }

    SSD_DEVICE static void mix(Tile (&sums)[TOKEN_TILES], const Fragment<1> (&residual)[TOKEN_TILES], uint32_t M) {
        const uint64_t first = ptx::wgmma_descriptor(M);
        ptx::wgmma_first(flat(sums), residual[0].word[0], first);
        SSD_UNROLL
        for (int k = 1; k < TOKEN_TILES; ++k) {
            ptx::wgmma_add<false>(flat(sums), residual[k].word[0], first + k * TOKEN_TILES * OPERAND_TILE_BYTES / STEP);
        }
        ptx::wgmma_commit();
    }

    SSD_DEVICE static void update(Tile (&sums)[KEY_TILES], const Fragment<1> (&residual)[TOKEN_TILES], uint32_t W) {
        const uint64_t first = ptx::wgmma_transposed_descriptor(W, TokenMatrix::PANEL_BYTES);
        ptx::wgmma_first_transposed(flat(sums), residual[0].word[0], first + sizeof(TokenMatrix) / STEP);
        SSD_UNROLL
        for (int i = 1; i < 2 * TOKEN_TILES; ++i) {
            const int term = 1 - i / TOKEN_TILES, k = i % TOKEN_TILES;
            ptx::wgmma_transposed(flat(sums), residual[k].word[0],
                                  first + (term * sizeof(TokenMatrix) + TokenMatrix::offset(k * TILE, 0)) / STEP);
        }
        ptx::wgmma_commit();
    }

    template <class... Registers> SSD_DEVICE static void start(Registers &... registers) {
        (pin(registers), ...);
        ptx::wgmma_fence();
    }

    template <int N> SSD_DEVICE static void pin(Tile (&tiles)[N]) { ptx::pin(flat(tiles)); }

    template <int N> SSD_DEVICE static void pin(Fragment<1> (&left)[N]) {
        SSD_UNROLL
        for (Fragment<1> & each : left) {
            ptx::pin(each.word[0]);
        }
    }

    template <int N_RUNNING, class... Results> SSD_DEVICE static void wait(Results &... results) {
        ptx::wgmma_wait<N_RUNNING>();
        (pin(results), ...);
    }

  private:
    static constexpr int STEP = 16; // the bytes that a descriptor counts in

    template <int N> SSD_DEVICE static auto flat(Tile (&tiles)[N]) -> float (&)[8 * N] {
        return reinterpret_cast<float (&)[8 * N]>(tiles);
    }
};

} // namespace ssd::delta_net::chunked
