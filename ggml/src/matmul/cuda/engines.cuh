// An engine multiplies decoded weights by operands, and adds that to F32 sums. The weights are the left operand, which
// may come from registers, so they are never written anywhere.
//
// An engine on tensor cores takes a step of a warp's 16 rows, and the two panels at `operands`, which have lines for
// LINES tokens. Of those it must multiply the first `n_token`. Sum 4n + 2r + j of lane 4g + q is the lane's row r, and
// token 8n + 2q + j. It has:
//
//     Element                                   what weights are decoded to
//     IS_COMPILED, IS_ASYNC                     this architecture has it; it reads shared memory as TMA does
//     pin(sums)                                 before a loop of steps, and after it
//     interleaved_step<LINES>(sums, left, ...)  it gets each product's weights as it comes to them
//     decoded_step<LINES>(sums, words, ...)     all of those are in registers already

#pragma once

#include "arch/ptx/wgmma.cuh"
#include "matmul/cuda/operands.cuh"
#include "weights/formats.cuh"

namespace ssd::matmul {

template <int TYPE> using ElementOf = std::conditional_t<TYPE == GGML_SSD_F16, __half, __nv_bfloat16>;

// Four warps together, in F16 or BF16. Each width is an instruction of its own, so it multiplies all N * 2 tokens.
template <int TYPE> struct Wgmma {
    using Element = ElementOf<TYPE>;
    static constexpr bool IS_COMPILED = ptx::HAS_WGMMA, IS_ASYNC = true;

    template <int N> SSD_DEVICE static void pin(float (&sums)[N]) { ptx::pin(sums); }

    // Starts product k, and returns while RUNNING may be unfinished, so that the next is decoded as they run. Each is a
    // group of its own. In a larger one, ptxas decodes between products and then serialises them.
    template <int RUNNING, int N, class Left>
    SSD_DEVICE static void overlap(float (&sums)[N], const Left & left, int k, uint64_t right) {
        uint32_t words[4];
        left.get(words, k);
        ptx::pin(words);
        ptx::wgmma_fence();
        ptx::wgmma_add<TYPE == GGML_SSD_BF16>(sums, words, right);
        ptx::wgmma_commit();
        ptx::wgmma_wait<RUNNING>();
    }

    // In two groups of products, which was 2 to 5% faster than eight. With any running past the step's end, ptxas keeps
    // their operands in registers of their own for each width, runs out, and serialises them.
    template <int LINES, int N, class Left>
    SSD_DEVICE static void interleaved_step(float (&sums)[N], const Left & left, uint32_t operands, int) {
        const uint64_t right = ptx::wgmma_swizzled_descriptor(operands);
        constexpr int HALF = STEP_PRODUCTS / 2;
        SSD_UNROLL
        for (int first = 0; first < STEP_PRODUCTS; first += HALF) {
            uint32_t words[HALF][4];
            SSD_UNROLL
            for (int k = 0; k < HALF; ++k) {
                left.get(words[k], first + k);
                ptx::pin(words[k]);
            }
            ptx::wgmma_fence();
            SSD_UNROLL
            for (int k = 0; k < HALF; ++k) {
                ptx::wgmma_add<TYPE == GGML_SSD_BF16>(sums, words[k], right + offset_of<LINES>(first + k));
            }
            ptx::wgmma_commit();
            ptx::wgmma_wait<1>();
        }
        ptx::wgmma_wait<0>();
    }

    template <int LINES, int N>
    SSD_DEVICE static void decoded_step(float (&sums)[N], uint32_t (&words)[STEP_PRODUCTS][4], uint32_t operands, int) {
        const uint64_t right = ptx::wgmma_swizzled_descriptor(operands);
        SSD_UNROLL
        for (auto & product : words) {
            ptx::pin(product);
        }
        ptx::pin(sums);
        ptx::wgmma_fence();
        SSD_UNROLL
        for (int k = 0; k < STEP_PRODUCTS; ++k) {
            ptx::wgmma_add<TYPE == GGML_SSD_BF16>(sums, words[k], right + offset_of<LINES>(k));
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
    }

    // Of product k's operands, in a descriptor's units.
    template <int LINES> SSD_DEVICE static int offset_of(int k) {
        return (k / 4 * LINES * LINE_BYTES + k % 4 * TILE * 2) / 16;
    }
};

// mma.sync, in F16, BF16 or E4M3. The steps are for the first two.
template <int TYPE> struct Mma {
    using Element = ElementOf<TYPE>;
    static constexpr bool IS_COMPILED = HAS_MMA<TYPE>, IS_ASYNC = false;

    template <int N> SSD_DEVICE static void pin(float (&)[N]) {}

    // One ldmatrix has loaded `right`, which is one product's operands for 16 tokens or rows.
    SSD_DEVICE static void multiply(float * sums, const uint32_t (&left)[4], const uint32_t (&right)[4]) {
        mma_of<TYPE>(sums, left, right[0], right[1]);
        mma_of<TYPE>(sums + 4, left, right[2], right[3]);
    }

    template <int LINES, int N, class Left>
    SSD_DEVICE static void interleaved_step(float (&sums)[N], const Left & left, uint32_t operands, int n_token) {
        const uint32_t line = operands + (lane() / TILE * 8 + lane() % 8) * LINE_BYTES;
        SSD_UNROLL
        for (int k = 0; k < STEP_PRODUCTS; ++k) {
            uint32_t words[4], right[4];
            left.get(words, k);
            const uint32_t piece = line + k / 4 * LINES * LINE_BYTES + swizzled(lane(), k % 4 * 2 + lane() / 8 % 2);
            SSD_UNROLL
            for (int first = 0; first < 2 * N; first += TILE) {
                if (first < n_token) {
                    ptx::load_matrices(right, piece + first * LINE_BYTES);
                    multiply(sums + first / 2, words, right);
                }
            }
        }
    }

    // Here one ldmatrix loads two products' operands for 8 tokens, so that a step of so few wastes nothing.
    template <int LINES, int N>
    SSD_DEVICE static void decoded_step(float (&sums)[N], uint32_t (&words)[STEP_PRODUCTS][4], uint32_t operands,
                                        int n_token) {
        constexpr int TILES = N / 4, AT_ONCE = lesser(TILES, 2);
        SSD_UNROLL
        for (int first = 0; first < TILES && (first == 0 || first * 8 < n_token); first += AT_ONCE) {
            SSD_UNROLL
            for (int n = 0; n < 4 * AT_ONCE; ++n) {
                const int i = n / AT_ONCE, tile = first + n % AT_ONCE;
                uint32_t right[4];
                ptx::load_matrices(right, operands + (i / 2 * LINES + tile * 8) * LINE_BYTES + lane() % 8 * LINE_BYTES +
                                              swizzled(lane(), i % 2 * 4 + lane() / 8));
                mma_of<TYPE>(sums + 4 * tile, words[2 * i], right[0], right[1]);
                mma_of<TYPE>(sums + 4 * tile, words[2 * i + 1], right[2], right[3]);
            }
        }
    }
};

} // namespace ssd::matmul
