// The int8 engine, for a panel of 64 columns of a warp's 32 rows. For each 32 columns, a sum gains
//
//     (the row's codes . the token's codes) the row's scale * the token's scale - the row's minimum * the token's sum
//
// The minima of a span are one more product, in F16.
//
// The scaling limits it, by the registers that it reads. A multiply-add with three fresh operands takes two cycles, and
// one that shares a scale with the one before takes one. Left alone, ptxas parts such neighbours, and fences can hold
// them together. But a fence also waits for every product and load before it, so each loop says whether it gains.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/schedule.cuh"
#include "matmul/cuda/int8_weights.cuh"

namespace ssd::matmul::int8 {

constexpr int WARP_ROWS = 32, STRIPES = WARP_ROWS / TILE, MOST_SHARED_BYTES = 99 << 10;

// Of a 16-byte unit among a panel's codes. Eight tokens then hit every bank.
SSD_DEVICE uint32_t code_place(unsigned token, unsigned unit) { return token * PANEL + (unit ^ token / 2 % 4) * 16; }

// A stripe's panel. The words are for each half of it, and the scales for each of the thread's two rows.
struct Left {
    uint32_t words[2][4];
    Quad scales[2];
};

// A panel of a warp's tokens, in shared memory.
struct Rights {
    const char *codes, *scales;

    SSD_DEVICE void load_codes(uint32_t (&words)[4], int eight) const {
        ptx::load_matrices(words, ptx::shared_address(codes) + code_place(lane() % 8, lane() / 8) + 8 * eight * PANEL);
    }

    // Those of the thread's two tokens, for each half of the panel.
    SSD_DEVICE Quad scales_of(int eight) const {
        return *reinterpret_cast<const Quad *>(scales + (8 * eight + lane() % 4 * 2) * SCALE_BYTES);
    }
};

// For a warp with up to TOKENS tokens, which it takes eight at a time.
template <class Format, int TOKENS, bool IS_FENCED> class Engine {
    static constexpr int EIGHTS = TOKENS / 8, N_PART = HAS_HALVES<Format> ? 2 : 1;

  public:
    // For each stripe, as in engines.cuh.
    using Sums = float[STRIPES][4 * EIGHTS];

    // Where ptxas knows these to be constants, its code for Ampere and Ada sets them again before most products.
    SSD_DEVICE Engine() {
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            starts[i] = ROUNDER_BITS + (__shfl_sync(ALL_LANES, lane(), i) - i);
        }
    }

    // For `n_token` tokens, or for all of them if IS_FULL. The next eight's products start while these are scaled.
    template <bool IS_FULL = false>
    SSD_DEVICE void multiply(Sums & sums, const Left (&lefts)[STRIPES], Rights rights, int n_token = TOKENS) const {
        uint32_t codes[2][4];
        Products products[N_PART];
        rights.load_codes(codes[0], 0);
        rights.load_codes(codes[1], 1);
        SSD_UNROLL
        for (int part = 0; part < N_PART; ++part) {
            start(products[part], part, lefts, codes[0]);
        }
        SSD_UNROLL
        for (int eight = 0; eight < EIGHTS && (eight == 0 || 8 * eight < n_token); ++eight) {
            const Quad of_tokens = rights.scales_of(eight);
            Scaled scaled;
            SSD_UNROLL
            for (int part = 0; part < N_PART; ++part) {
                scale_by_rows(scaled, products[part], part, lefts);
                fence();
                if (eight + 1 < EIGHTS) {
                    start(products[part], part, lefts, codes[1 - eight % 2]);
                }
            }
            if (eight + 2 < EIGHTS) {
                rights.load_codes(codes[eight % 2], eight + 2);
            }
            add(sums, eight, scaled, of_tokens);
            if constexpr (IS_FULL) { // otherwise the loop's test is one
                fence();
            }
        }
    }

    // For a span. `own_minima` is the address of those of the row that is the lane's in a product's order.
    SSD_DEVICE static void subtract_minima(Sums & sums, const char * own_minima, const char * token_sums, int n_token) {
        static_assert(STRIPES == 2, "one ldmatrix loads the warp's minima");
        uint32_t left[4], right[4];
        ptx::load_matrices(left, ptx::shared_address(own_minima));
        SSD_UNROLL
        for (int eight = 0; eight < EIGHTS && (eight % 4 || 8 * eight < n_token); ++eight) {
            if (eight % 4 == 0) {
                ptx::load_matrices(right, ptx::shared_address(token_sums) +
                                              lesser(8 * eight + lane(), TOKENS - 1) * SUM_BYTES);
            }
            SSD_UNROLL
            for (int s = 0; s < STRIPES; ++s) {
                ptx::mma_half_depth(sums[s] + 4 * eight, left[2 * s], left[2 * s + 1], right[eight % 4]);
            }
        }
    }

  private:
    using Products = int[2][STRIPES][4]; // for each half of the panel
    using Scaled = float[2][STRIPES][4];

    SSD_DEVICE static void fence() {
        if constexpr (IS_FENCED) {
            ptx::scheduling_fence();
        }
    }

    // A part has the weights that share a scale.
    SSD_DEVICE void start(Products & products, int part, const Left (&lefts)[STRIPES],
                          const uint32_t (&right)[4]) const {
        SSD_UNROLL
        for (int i = 0; i < 2 * STRIPES; ++i) {
            const int half = i / STRIPES, stripe = i % STRIPES;
            const uint32_t (&a)[4] = lefts[stripe].words[half], * const b = right + 2 * half;
            if constexpr (HAS_HALVES<Format>) {
                ptx::mma_int8_half_depth(products[half][stripe], a[2 * part], a[2 * part + 1], b[part], starts);
            } else {
                ptx::mma_int8(products[half][stripe], a, b[0], b[1], starts);
            }
        }
    }

    // Integer sums start from ROUNDER_BITS, and so are floats already. A scale has at most 20 bits, so ROUNDER times it
    // is exact, and taking that off loses at most one unit.
    SSD_DEVICE static void scale_by_rows(Scaled & scaled, const Products & products, int part,
                                         const Left (&lefts)[STRIPES]) {
        SSD_UNROLL
        for (int i = 0; i < 8 * STRIPES; ++i) {
            const int half = i / 4 / STRIPES, stripe = i / 4 % STRIPES, e = i % 4;
            const float * const of_row = &lefts[stripe].scales[e / 2].v[2 * half];
            const float offset = HAS_HALVES<Format> ? (of_row[0] + of_row[1]) * -ROUNDER : of_row[1];
            float & own = scaled[half][stripe][e];
            own = fmaf(__uint_as_float(products[half][stripe][e]), of_row[part], part > 0 ? own : offset);
        }
    }

    SSD_DEVICE static void add(Sums & sums, int eight, const Scaled & scaled, const Quad & of_tokens) {
        SSD_UNROLL
        for (int i = 0; i < 8 * STRIPES; ++i) {
            const int half = i / 4 / STRIPES, token = i / 2 / STRIPES % 2, stripe = i / 2 % STRIPES;
            const int e = i % 2 * 2 + token;
            float & sum = sums[stripe][4 * eight + e];
            sum = fmaf(scaled[half][stripe][e], of_tokens[2 * token + half], sum);
        }
    }

    int starts[4]; // of a product's integer sums
};

} // namespace ssd::matmul::int8
