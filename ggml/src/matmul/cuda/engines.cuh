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

// The matvec's engine, in integers. It holds one slice of the token in a thread's registers.
class Dp2a {
  public:
    SSD_DEVICE explicit Dp2a(const Slice & from) : slice(from) {
        SSD_UNROLL
        for (int i = 0; i < QUARTER / 2; ++i) {
            sums[i / 8] = ptx::dot_low_bytes(slice.pairs[i], 0x0101, sums[i / 8]);
        }
    }

    SSD_DEVICE void multiply(float factor) { slice.unit *= factor; }

    // With its columns of a row, where it is slice `number`.
    template <class Format> SSD_DEVICE float dot(const char * row, int number, const void * codebook) const {
        if constexpr (std::is_same_v<Format, Q5_0>) {
            return dot(Format::block_at(row, number));
        } else {
            const char * pieces[Format::N_PIECE];
            SSD_UNROLL
            for (int i = 0; i < Format::N_PIECE; ++i) {
                pieces[i] = row + Format::piece(i, number / 4).offset;
            }
            return dot(Format::template decode<float>(pieces, {number / 4, number % 4, codebook}));
        }
    }

  private:
    using Q5_0 = SmallBlocks<WeightType::Q5_0, 5>;

    // The pairs `low` and `high` with the two halves of a word.
    SSD_DEVICE int add(int sum, uint32_t bytes, int low, int high) const {
        return ptx::dot_high_bytes(slice.pairs[high], bytes, ptx::dot_low_bytes(slice.pairs[low], bytes, sum));
    }

    // Most of a Nemotron's Q4_K_M is Q5_0. Joining its fifth bits to their nibbles costs more than multiplying them
    // apart. Bits stay where a mask leaves them, so the three sums are 1, 4 and 16 times what they stand for.
    SSD_DEVICE float dot(const Q5_0::Block & block) const {
        int ones = -16 * (sums[0] + sums[1]), fours = 0, sixteens = 0;
        SSD_UNROLL
        for (int w = 0; w < 4; ++w) {
            ones = add(ones, block.payload[1 + w] & NIBBLES, 2 * w, 2 * w + 1);
            sixteens = add(sixteens, block.payload[1 + w] & ~NIBBLES, 8 + 2 * w, 9 + 2 * w);
        }
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            // Each byte of bits comes twice, so that a pair of columns has the same place in both.
            const uint32_t bits = __byte_perm(block.payload[0], block.payload[0] >> 1, half ? 0x7362 : 0x5140);
            SSD_UNROLL
            for (int j = 0; j < 4; j += 2) {
                const uint32_t placed = j ? bits : bits << 4;
                ones = add(ones, placed & 0x10101010, 8 * half + j, 8 * half + j + 4);
                fours = add(fours, placed & 0x40404040, 8 * half + j + 1, 8 * half + j + 5);
            }
        }
        return float(ones + (fours >> 2) + (sixteens >> 4)) * __half2float(block.scale) * slice.unit;
    }

    SSD_DEVICE float dot(const Codes<float> & codes) const {
        float product = 0;
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            int exact = -codes.zero * sums[half];
            SSD_UNROLL
            for (int w = 4 * half; w < 4 * half + 4; ++w) {
                exact = add(exact, codes.words[w], 2 * w, 2 * w + 1);
            }
            product = fmaf(float(exact), codes.scale[half], fmaf(-codes.minimum[half], float(sums[half]), product));
        }
        return product * slice.unit;
    }

    Slice slice;
    int sums[2] = {};
};

// The matvec's engine for F32, F16 and BF16 weights. The token stays F32 in shared memory, and a row's threads take its
// quads in turn.
class Fma {
  public:
    SSD_DEVICE Fma(const float * values, const Weights & w, int row_threads, float factor)
        : values(values), w(w), row_threads(row_threads), factor(factor) {}

    template <class> SSD_DEVICE float dot(const char * row, int first, const void *) const {
        float sum = 0;
#pragma unroll 1
        for (int quad = first; quad < w.n_column / 4; quad += row_threads) {
            const Quad x = Quad::at(values + 4 * quad), y = weights_at(row, quad);
            sum += fmaf(x[0], y[0], x[1] * y[1]) + fmaf(x[2], y[2], x[3] * y[3]);
        }
        return sum * factor;
    }

  private:
    SSD_DEVICE Quad weights_at(const char * row, int quad) const {
        if (w.type == WeightType::F32) {
            return reinterpret_cast<const Quad *>(row)[quad];
        }
        const uint2 pairs = reinterpret_cast<const uint2 *>(row)[quad];
        return make_quad([&](int j) {
            const uint16_t bits = (j < 2 ? pairs.x : pairs.y) >> j % 2 * 16;
            return w.type == WeightType::F16 ? __half2float(__ushort_as_half(bits)) : from_bf16(bits).x;
        });
    }

    const float * values;
    const Weights & w;
    int row_threads;
    float factor;
};

} // namespace ssd::matmul
