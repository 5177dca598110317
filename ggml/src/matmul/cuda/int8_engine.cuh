// The int8 engine, for a panel of 64 columns of a block's 128 rows. For each 32 columns, a sum gains
//
//     (the row's codes . the token's codes) the row's scale * the token's scale - the row's minimum * the token's sum
//
// Weights are unpacked into shared memory, once for all of a tile's tokens. A warp multiplies 32 rows by a run of
// tokens. The scaling limits it, by the registers that it reads. The minima of a span are one more product, in F16.

#pragma once

#include "matmul/cuda/int8_operands.cuh"
#include "matmul/cuda/loader.cuh"

namespace ssd::matmul::int8 {

constexpr int ROW_WARPS = 4, WARP_ROWS = BLOCK_ROWS / ROW_WARPS, STRIPES = WARP_ROWS / TILE;
constexpr int UNPACKERS = BLOCK_ROWS * PANEL / QUARTER; // threads

// An unpacked row has a panel's codes, and then their scales. The odd pitch spreads the banks.
constexpr int ROW_BYTES = PANEL + 16, UNPACKED_BYTES = BLOCK_ROWS * ROW_BYTES, MINIMA_BYTES = BLOCK_ROWS * SUM_BYTES;

// Of a 16-byte unit among a stage's codes. Eight tokens then hit every bank.
SSD_DEVICE uint32_t code_place(unsigned token, unsigned unit) { return token * PANEL + (unit ^ token / 2 % 4) * 16; }

// A warp unpacks a stripe of 16 rows, and its halves take the panel's. The stripe's even rows are stored before its odd
// ones, so that the two rows of a thread's sums are adjacent.
template <class Format> struct Unpacker {
    static constexpr bool HAS_MINIMA = facts_of<Format>().has_minima(),
                          HAS_HALVES = facts_of<Format>().has_half_scales();

    // From a stage of raw weights.
    SSD_DEVICE Unpacker(const char * stage, const Weights & w, int first_row, unsigned panel) : panel(panel) {
        const int row = first_of_stripe() + lane() % 8 * 2 + lane() / 8 % 2;
        const uint32_t address = uint32_t(uintptr_t(w.data)) + (first_row + row) * uint32_t(w.row_bytes);
        codes = StagedRow<Format>::template decode<float>(
            stage + gemm::row_place(row, StagedRow<Format>::UNITS), address, w.n_column,
            {int(panel / 2), int(panel % 2 * 2 + lane() / TILE), nullptr});
    }

    // Codes are shifted to the top of their bytes, where one flipped bit takes their zero off.
    SSD_DEVICE void store(char * unpacked, char * minima) const {
        const int spread = 128 / codes.zero, half = lane() / TILE, place = first_of_stripe() + lane() % TILE;
        const auto word = [&](int w) { return codes.words[w] * spread ^ 0x80808080; };
        char * const row = unpacked + place * ROW_BYTES;
        SSD_UNROLL
        for (int w = 0; w < 8; w += 4) {
            reinterpret_cast<uint4 *>(row + half * QUARTER)[w / 4] = {word(w), word(w + 1), word(w + 2), word(w + 3)};
        }
        if constexpr (HAS_HALVES) {
            reinterpret_cast<float2 *>(row + PANEL)[half] = {codes.scale[0] / spread, codes.scale[1] / spread};
        } else {
            reinterpret_cast<float *>(row + PANEL)[half] = codes.scale[0] / spread;
        }
        if constexpr (HAS_MINIMA) {
            reinterpret_cast<__half *>(minima + place * SUM_BYTES)[panel % PANELS * 2 + half] =
                __half(-codes.minimum[0]);
        }
    }

    SSD_DEVICE static int first_of_stripe() { return threadIdx.x % UNPACKERS / WARP * TILE; }

    unsigned panel;
    Codes<float> codes;
};

// For a warp with up to TOKENS tokens, which it takes CHUNK at a time. Its pointers are to the warp's own rows and
// tokens.
template <bool HAS_HALVES, int TOKENS, int CHUNK> class Engine {
    static constexpr int EIGHTS = TOKENS / 8;

  public:
    // For each stripe, as in engines.cuh.
    using Sums = float[STRIPES][4 * EIGHTS];

    SSD_DEVICE Engine() {
        // Where ptxas knows these to be constants, its code for Ampere and Ada sets them again before most products.
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            starts[i] = HAS_HALVES ? ROUNDER_BITS + (__shfl_sync(ALL_LANES, lane(), i) - i) : 0;
        }
    }

    // Calls meanwhile() once, where its instructions can fill the gaps.
    template <class Meanwhile>
    SSD_DEVICE void multiply(Sums & sums, const char * rows, const char * codes, const char * scales, int n_token,
                             Meanwhile meanwhile) const {
        const auto right_at = [&](int eight) {
            Right right;
            ptx::load_matrices(right.words,
                               ptx::shared_address(codes) + code_place(lane() % 8, lane() / 8) + 8 * eight * PANEL);
            right.scales = *reinterpret_cast<const Quad *>(scales + (8 * eight + lane() % 4 * 2) * SCALE_BYTES);
            return right;
        };

        Right next = right_at(0);
        Left lefts[STRIPES];
        SSD_UNROLL
        for (int i = 0; i < 2 * STRIPES; ++i) {
            const char * const stripe = rows + i / 2 * TILE * ROW_BYTES;
            ptx::load_matrices(lefts[i / 2].words[i % 2], ptx::shared_address(stripe) + lane() % TILE * ROW_BYTES +
                                                              i % 2 * QUARTER + lane() / TILE * 16);
            lefts[i / 2].scales[i % 2] =
                *reinterpret_cast<const Scales *>(stripe + (i % 2 * 8 + lane_row()) * ROW_BYTES + PANEL);
        }
        SSD_UNROLL
        for (int eight = 0; eight < EIGHTS && has(eight, CHUNK, n_token); ++eight) {
            const Right right = next;
            if (eight + 1 < EIGHTS) {
                next = right_at(eight + 1);
            }
            SSD_UNROLL
            for (int i = 0; i < 2 * STRIPES; ++i) {
                add(sums[i % STRIPES] + 4 * eight, lefts[i % STRIPES], right, i / STRIPES);
            }
            if (eight == lesser(CHUNK / 8 - 1, 2)) {
                meanwhile();
            }
        }
    }

    // For a span.
    SSD_DEVICE static void subtract_minima(Sums & sums, const char * minima, const char * token_sums, int n_token) {
        static_assert(STRIPES == 2, "one ldmatrix loads the warp's minima");
        uint32_t left[4], right[4];
        ptx::load_matrices(left, ptx::shared_address(minima) + lane() * SUM_BYTES);
        SSD_UNROLL
        for (int eight = 0; eight < EIGHTS && has(eight, greater(CHUNK, WARP), n_token); ++eight) {
            if (eight % 4 == 0) {
                ptx::load_matrices(right, ptx::shared_address(token_sums) + (8 * eight + lane()) * SUM_BYTES);
            }
            SSD_UNROLL
            for (int s = 0; s < STRIPES; ++s) {
                ptx::mma_half_depth(sums[s] + 4 * eight, left[2 * s], left[2 * s + 1], right[eight % 4]);
            }
        }
    }

  private:
    struct alignas(HAS_HALVES ? 16 : 8) Scales {
        float v[HAS_HALVES ? 4 : 2];
    };

    // A stripe. The words are for each half of the panel, and the scales for each of the thread's rows.
    struct Left {
        uint32_t words[2][4];
        Scales scales[2];
    };

    // Eight tokens. The scales are the thread's two tokens', for each half of the panel.
    struct Right {
        uint32_t words[4];
        Quad scales;
    };

    // It asks only where a chunk begins.
    SSD_DEVICE static bool has(int eight, int chunk, int n_token) {
        return eight == 0 || 8 * eight % chunk > 0 || 8 * eight < n_token;
    }

    // With two scales, conversions would cost more than products that start from ROUNDER_BITS, and so are floats
    // already. A scale has at most 20 bits, so ROUNDER times it is exact, and taking that off loses at most one unit.
    SSD_DEVICE void add(float * sums, const Left & left, const Right & right, int half) const {
        int low[4], high[4];
        const uint32_t (&a)[4] = left.words[half];
        if constexpr (HAS_HALVES) {
            ptx::mma_int8_half_depth(low, a[0], a[1], right.words[2 * half], starts);
            ptx::mma_int8_half_depth(high, a[2], a[3], right.words[2 * half + 1], starts);
        } else {
            ptx::mma_int8(low, a, right.words[2 * half], right.words[2 * half + 1], starts);
        }
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            const float * const scales = left.scales[i / 2].v;
            float product;
            if constexpr (HAS_HALVES) {
                const float first = scales[2 * half], second = scales[2 * half + 1];
                product = fmaf(__uint_as_float(low[i]), first,
                               fmaf(__uint_as_float(high[i]), second, (first + second) * -ROUNDER));
            } else {
                product = float(low[i]) * scales[half];
            }
            sums[i] = fmaf(product, right.scales[i % 2 * 2 + half], sums[i]);
        }
    }

    int starts[4]; // of a product's integer sums
};

} // namespace ssd::matmul::int8
