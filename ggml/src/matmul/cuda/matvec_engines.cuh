// A matvec's engine has a thread's share of the token, and dot(row) multiplies the same columns of a row by that.

#pragma once

#include "matmul/cuda/operands.cuh"
#include "weights/formats.cuh"

namespace ssd::matmul::matvec {

// `sum` and the products of two pairs of the token with the two halves of a word of codes.
SSD_DEVICE int add_products(int sum, uint32_t codes, uint32_t low, uint32_t high) {
    return ptx::dot_high_bytes(high, codes, ptx::dot_low_bytes(low, codes, sum));
}

// Of the 16 values from `pairs` on.
SSD_DEVICE int sum_of_half(const uint32_t * pairs) {
    int sum = 0;
    SSD_UNROLL
    for (int i = 0; i < 8; ++i) {
        sum = ptx::dot_low_bytes(pairs[i], 0x0101, sum);
    }
    return sum;
}

// In integers, with slice `number` of the token times `factor` in registers. This one takes any format, by its decoder.
template <class Format> class Dp2a {
  public:
    SSD_DEVICE Dp2a(const Slice * slices, unsigned number, float factor, const void * codebook)
        : slice(slices[number]), place{int(number / 4), int(number % 4), codebook},
          sums{sum_of_half(slice.pairs), sum_of_half(slice.pairs + 8)} {
        slice.unit *= factor;
    }

    SSD_DEVICE float dot(const char * row) const {
        const char * pieces[Format::N_PIECE];
        SSD_UNROLL
        for (int i = 0; i < Format::N_PIECE; ++i) {
            pieces[i] = row + Format::piece(i, place.step).offset;
        }
        const Codes<float> codes = Format::template decode<float>(pieces, place);
        float product = 0;
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            int exact = -codes.zero * sums[half];
            SSD_UNROLL
            for (int w = 4 * half; w < 4 * half + 4; ++w) {
                exact = add_products(exact, codes.words[w], slice.pairs[2 * w], slice.pairs[2 * w + 1]);
            }
            product = fmaf(float(exact), codes.scale[half], fmaf(-codes.minimum[half], float(sums[half]), product));
        }
        return product * slice.unit;
    }

  private:
    Slice slice;
    Place place;
    int sums[2];
};

// Most of a Nemotron's Q4_K_M is Q5_0. Joining its fifth bits to their nibbles costs more than multiplying them apart.
// Bits stay where a mask leaves them, so the three sums are 1, 4 and 16 times what they stand for.
template <> class Dp2a<SmallBlocks<WeightType::Q5_0, 5>> {
  public:
    SSD_DEVICE Dp2a(const Slice * slices, unsigned number, float factor, const void *)
        : slice(slices[number]), number(number),
          offset(-16 * (sum_of_half(slice.pairs) + sum_of_half(slice.pairs + 8))) {
        slice.unit *= factor;
    }

    SSD_DEVICE float dot(const char * row) const {
        const auto block = SmallBlocks<WeightType::Q5_0, 5>::block_at(row, number);
        const uint32_t * const x = slice.pairs;
        int ones = offset, fours = 0, sixteens = 0;
        SSD_UNROLL
        for (int w = 0; w < 4; ++w) {
            ones = add_products(ones, block.payload[1 + w] & NIBBLES, x[2 * w], x[2 * w + 1]);
            sixteens = add_products(sixteens, block.payload[1 + w] & ~NIBBLES, x[8 + 2 * w], x[9 + 2 * w]);
        }
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            // Each byte of bits comes twice, so that a pair of columns has the same place in both.
            const uint32_t bits = __byte_perm(block.payload[0], block.payload[0] >> 1, half ? 0x7362 : 0x5140);
            SSD_UNROLL
            for (int j = 0; j < 4; j += 2) {
                const uint32_t placed = j ? bits : bits << 4;
                ones = add_products(ones, placed & 0x10101010, x[8 * half + j], x[8 * half + j + 4]);
                fours = add_products(fours, placed & 0x40404040, x[8 * half + j + 1], x[8 * half + j + 5]);
            }
        }
        return float(ones + (fours >> 2) + (sixteens >> 4)) * __half2float(block.scale) * slice.unit;
    }

  private:
    Slice slice;
    int number, offset;
};

// Q4_K and Q5_K, in three quarters of the decoder's instructions. High nibbles, fifth bits and the minimum stay where a
// mask leaves them.
template <bool FIVE_BITS> class Dp2a<BlocksWithMinima<FIVE_BITS>> {
    using Format = BlocksWithMinima<FIVE_BITS>;

  public:
    SSD_DEVICE Dp2a(const Slice * slices, unsigned number, float factor, const void *)
        : slice(slices[number]), header(Format::piece(0, number / 4).offset),
          nibbles(header + Format::HEADER_BYTES + number % 8 / 2 * 32), mask(number % 2 ? ~NIBBLES : NIBBLES),
          bytes(0x40 + 0x11 * (number % 4)), shift(number / 2 & 2), low_mask(number & 4 ? 0x0f0f : 0),
          fifth_mask(0x01010101u << number % 8) {
        fifth_unit = __uint_as_float((127 + 4 + number % 2 * 4 - number % 8) << 23);
        slice.unit *= factor;
        total = float(sum_of_half(slice.pairs) + sum_of_half(slice.pairs + 8)) * (slice.unit * -0x1p-8f);
        slice.unit *= number % 2 ? 0x1p-4f : 1;
    }

    SSD_DEVICE float dot(const char * row) const {
        const uint4 head = *reinterpret_cast<const uint4 *>(row + header);
        float product = masked_dot(row + nibbles, mask);
        if constexpr (FIVE_BITS) {
            product = fmaf(masked_dot(row + header + 16, fifth_mask), fifth_unit, product);
        }
        const uint32_t sixes = ptx::select_bits(low_mask, ptx::permute(head.w, head.w >> 4, bytes),
                                                ptx::permute(head.y, head.z, bytes) >> shift);
        const float scale = float_of(head.x) * float(int(sixes & 63));
        const float minimum = float_of(head.x >> 16) * float(int(sixes & 0x3f00));
        return fmaf(product, scale * slice.unit, minimum * total);
    }

  private:
    SSD_DEVICE float masked_dot(const char * from, uint32_t bits) const {
        uint32_t words[8];
        load_words<8, 16>(words, from);
        int exact = 0;
        SSD_UNROLL
        for (int w = 0; w < 8; ++w) {
            exact = add_products(exact, words[w] & bits, slice.pairs[2 * w], slice.pairs[2 * w + 1]);
        }
        return float(exact);
    }

    Slice slice;
    float total;
    int header, nibbles;
    uint32_t mask, bytes, shift, low_mask, fifth_mask;
    float fifth_unit; // a power of two, in the nibbles' units
};

// Q6_K, in 89 instructions where the decoder takes 123. In place of one slice, a thread has the same half of the two
// whose nibbles share their bytes.
template <> class Dp2a<Q6KBlocks> {
  public:
    SSD_DEVICE Dp2a(const Slice * slices, unsigned number, float factor, const void *) : turn(number & 2) {
        const unsigned half = number % 2, step = number / 4;
        SSD_UNROLL
        for (int i = 0; i < 2; ++i) {
            const Slice & slice = slices[4 * step + turn / 2 + 2 * i];
            load_words<8, 16>(pairs[i], reinterpret_cast<const char *>(slice.pairs + 8 * half));
            units[i] = slice.unit * factor;
            offsets[i] = -32 * sum_of_half(pairs[i]);
        }
        const int tail = Q6KBlocks::piece(2, step).offset;
        lows = Q6KBlocks::piece(0, step).offset + 16 * (number % 4);
        highs = Q6KBlocks::piece(1, step).offset + 16 * half;
        scales = tail + step % 2 * 8 + number % 4;
        common_scale = tail + 16;
    }

    SSD_DEVICE float dot(const char * row) const {
        const int shift = ptx::shared_address(row + lows) & 2;
        const uint32_t *const low = reinterpret_cast<const uint32_t *>(row + lows - shift),
                              *const high = reinterpret_cast<const uint32_t *>(row + highs - shift);
        int exact[2] = {offsets[0], offsets[1]};
        SSD_UNROLL
        for (int w = 0; w < 4; ++w) {
            const uint32_t nibbles = __funnelshift_r(low[w], low[w + 1], 8 * shift);
            const uint32_t twos = __funnelshift_r(high[w], high[w + 1], 8 * shift + turn) & 0x33333333;
            SSD_UNROLL
            for (int i = 0; i < 2; ++i) {
                const uint32_t codes = ptx::select_bits(NIBBLES, nibbles >> 4 * i, i ? twos : twos * 16);
                exact[i] = add_products(exact[i], codes, pairs[i][2 * w], pairs[i][2 * w + 1]);
            }
        }
        const int8_t * const own = reinterpret_cast<const int8_t *>(row + scales);
        const float common = float_of(*reinterpret_cast<const uint16_t *>(row + common_scale));
        return fmaf(float(exact[0]) * float(own[0]) * common, units[0],
                    float(exact[1]) * float(own[4]) * common * units[1]);
    }

  private:
    uint32_t pairs[2][8];
    float units[2];
    int offsets[2];
    unsigned turn; // of its high bits within their bytes
    int lows, highs, scales, common_scale;
};

// For F32, F16 and BF16 weights. The token stays F32 in shared memory, and a row's threads take its quads in turn.
class Fma {
  public:
    SSD_DEVICE Fma(const float * values, const Weights & w, int first, int row_threads, float factor)
        : values(values), w(w), first(first), row_threads(row_threads), factor(factor) {}

    SSD_DEVICE float dot(const char * row) const {
        float sum = 0;
#pragma unroll 1
        for (int quad = first; 4 * quad < w.n_column; quad += row_threads) {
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
    int first, row_threads;
    float factor;
};

} // namespace ssd::matmul::matvec
