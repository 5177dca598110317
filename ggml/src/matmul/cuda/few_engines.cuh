// An engine multiplies a panel of a tile's raw weights by the warp's operand. Lane 4g + q has the rows g and g + 8,
// which begin at the same place within 16 bytes. Its sum 2r + j is row r and token 2q + j, in units of UNIT.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "matmul/cuda/few_operand.cuh"
#include "weights/formats.cuh"

namespace ssd::matmul::few {

// Arithmetic on words that are pairs of F16 values.
SSD_DEVICE __half2 as_pair(uint32_t word) { return reinterpret_cast<const __half2 &>(word); }
SSD_DEVICE uint32_t as_word(__half2 pair) { return reinterpret_cast<const uint32_t &>(pair); }
SSD_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    return as_word(__hfma2(as_pair(a), as_pair(b), as_pair(c)));
}
SSD_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) { return as_word(__hmul2(as_pair(a), as_pair(b))); }
SSD_DEVICE uint32_t twice(uint32_t pair, int half) {
    return as_word(half ? __high2half2(as_pair(pair)) : __low2half2(as_pair(pair)));
}

SSD_DEVICE void mma(float * sums, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, const uint32_t * right) {
    const uint32_t left[4] = {a0, a1, a2, a3};
    ptx::mma(sums, left, right[0], right[1]);
}

template <class Format> constexpr bool IS_SMALL_BLOCKS = false;
template <WeightType TYPE, int N_WORD> constexpr bool IS_SMALL_BLOCKS<SmallBlocks<TYPE, N_WORD>> = true;

// Lane 4g + q has two adjacent quarters of the 256 columns at `row`, from 64q on. This is quarter i of those.
template <class Format>
SSD_DEVICE Codes<__half> decode_quarter(const char * row, int i, bool is_past_row, const void * codebook) {
    const int q = lane() % 4;
    Codes<__half> codes;
    if constexpr (IS_SMALL_BLOCKS<Format>) { // two blocks are whole words, so the shift is a constant
        constexpr int BYTES = Format::piece(0, 0).bytes / 4;
        codes = Format::template decode_words<__half>(
            reinterpret_cast<const uint32_t *>(row + q * 2 * BYTES + i * (BYTES - 2)), 2 * i);
    } else {
        const char * pieces[Format::N_PIECE];
        SSD_UNROLL
        for (int p = 0; p < Format::N_PIECE; ++p) {
            pieces[p] = row + Format::piece(p, q / 2).offset;
        }
        codes = Format::template decode<__half>(pieces, {q / 2, q % 2 * 2 + i, codebook});
    }
    if (Format::N_PIECE == 1 && is_past_row) {
        codes.clear();
    }
    return codes;
}

// Of those two quarters of a block of Q4_K: a byte for the first's scale, for its minimum, and the same for the second.
SSD_DEVICE uint32_t scales_and_minima(const uint4 & header) {
    const int q = lane() % 4;
    const uint32_t bytes = q % 2 ? 0x7362 : 0x5140, low_mask = q < 2 ? 0 : NIBBLES;
    const uint32_t lows = __byte_perm(header.w, header.w >> 4, bytes);
    const uint32_t rest = __byte_perm(header.y, header.z, bytes) >> (q & 2);
    return ptx::select_bits(low_mask, lows, rest) & 0x3f3f3f3f;
}

// A block of Q6_K, for an interleaved operand: lane 4g + q has 8 of each quarter's columns, from 8q on.
class InterleavedQ6K {
  public:
    // It begins `shift` bytes, 0 or 2, into a word.
    SSD_DEVICE InterleavedQ6K(const char * block, int shift)
        : block(block), words(reinterpret_cast<const uint32_t *>(block - shift)), shift(shift) {}

    // A pair of 1152 + the scale, for the quarters 2i and 2i + 1 of a half.
    SSD_DEVICE uint32_t biased_scales(int half, int i) const {
        const uint32_t * const at = words + SCALES + 2 * half + i;
        return (__byte_perm(at[0], at[1], 0x0200 + 0x0101 * (shift + lane() % 4 / 2)) & 0x00ff00ff) ^ 0x64806480;
    }

    // For each quarter of a half, the codes of the lane's columns from 4u on.
    SSD_DEVICE void get(uint32_t (&codes)[4], int half, int u) const {
        const uint32_t * const own = words + lane() % 4 * 2 + u;
        const auto word = [&](int at) { return __funnelshift_r(own[at], own[at + 1], 8 * shift); };
        const uint32_t highs = word(HIGHS + 8 * half);
        SSD_UNROLL
        for (int j = 0; j < 2; ++j) {
            const uint32_t nibbles = word(16 * half + 8 * j), twos = highs >> 2 * j & 0x33333333;
            codes[j] = ptx::select_bits(NIBBLES, nibbles, twos * 16);
            codes[j + 2] = ptx::select_bits(NIBBLES, nibbles >> 4, twos);
        }
    }

    SSD_DEVICE uint16_t factor() const { return *reinterpret_cast<const uint16_t *>(block + 4 * FACTOR); }

  private:
    static constexpr int HIGHS = 32, SCALES = 48, FACTOR = 52; // words

    const char * block;
    const uint32_t * words;
    int shift;
};

// Any format, by its decoder.
template <class Format> class Engine {
  public:
    static constexpr float UNIT = 1;

    // The row has `n_column` from the panel on.
    SSD_DEVICE Engine(const Operand &, int n_column, const void * codebook)
        : is_past_row(lane() % 4 * 2 * QUARTER >= n_column), exponents(held_exponents()), codebook(codebook) {}

    SSD_DEVICE void multiply(float (&sums)[4], const char * first, const char * second, const Operand & x) const {
        float chains[2][4] = {};
        SSD_UNROLL
        for (int i = 0; i < 2; ++i) {
            const Codes<__half> a = decode_quarter<Format>(first, i, is_past_row, codebook);
            const Codes<__half> b = decode_quarter<Format>(second, i, is_past_row, codebook);
            SSD_UNROLL
            for (int w = 0; w < 8; ++w) {
                mma(chains[w % 2], a.pair(w, 0, 2, exponents), b.pair(w, 0, 2, exponents), a.pair(w, 1, 3, exponents),
                    b.pair(w, 1, 3, exponents), x.words + 16 * i + 2 * w);
            }
        }
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            sums[i] = chains[0][i] + chains[1][i];
        }
    }

  private:
    bool is_past_row;
    uint32_t exponents;
    const void * codebook;
};

// Q4_K and Q5_K. A masked code is a subnormal, and its product with the 6-bit scale is exact. The minima have a product
// of their own, with the sums of their columns.
template <bool FIVE_BITS> class Engine<BlocksWithMinima<FIVE_BITS>> {
  public:
    static constexpr float UNIT = 0x1p19f;

    // The operand is the left one here, and the right one picks each lane's columns, times 1 / 32.
    SSD_DEVICE Engine(const Operand & x, int, const void *) {
        const uint32_t pick = lane() / 8 == lane() % 4 ? 0x28002800 : 0, picks[2] = {pick, pick};
        float chains[2][4] = {};
        SSD_UNROLL
        for (int w = 0; w < 8; ++w) {
            mma(chains[w % 2], x.words[2 * w], x.words[16 + 2 * w], x.words[2 * w + 1], x.words[17 + 2 * w], picks);
        }
        const float a = chains[0][0] + chains[1][0], b = chains[0][2] + chains[1][2];
        column_sums[0] = round_pair<GGML_SSD_F16>(a, b);
        column_sums[1] = round_pair<GGML_SSD_F16>(a - float_of(column_sums[0]), b - float_of(column_sums[0] >> 16));
    }

    SSD_DEVICE void multiply(float (&sums)[4], const char * first, const char * second, const Operand & x) const {
        uint32_t factors[2], scales[2], minima[2];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const uint4 header = *reinterpret_cast<const uint4 *>(r ? second : first);
            const uint32_t sixes = scales_and_minima(header);
            factors[r] = header.x;
            scales[r] = fma_pairs(__byte_perm(sixes, EXPONENTS, 0x4240), FIVE_BITS ? 0x50005000 : 0x40005000,
                                  FIVE_BITS ? 0xf800f800 : 0xe800f800); // times 32, or 2 for a high nibble
            minima[r] = fma_pairs(__byte_perm(sixes, EXPONENTS, 0x4341), 0x00200020, 0x98009800); // times 2^-19
        }
        float chains[2][4] = {}, least[4] = {};
        mma(least, minima[0], minima[1], minima[0], minima[1], column_sums);
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            const Half a(first, half), b(second, half);
            SSD_UNROLL
            for (int n = 0; n < 8; ++n) {
                const int w = n / 2, i = n % 2;
                const auto weights = [&](int r, int odd) {
                    return multiply_pairs((r ? b : a).pair(w, i, odd), twice(scales[r], i));
                };
                mma(chains[i], weights(0, 0), weights(1, 0), weights(0, 1), weights(1, 1),
                    x.words + 16 * i + 8 * half + 2 * w);
            }
        }
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            sums[i] = fmaf(chains[0][i] + chains[1][i], float_of(factors[i / 2]),
                           least[i] * (-32 * float_of(factors[i / 2] >> 16)));
        }
    }

  private:
    // Of a row: 16 columns of each of the lane's two quarters.
    struct Half {
        SSD_DEVICE Half(const char * block, int half) {
            load_words<4, 16>(nibbles, block + BlocksWithMinima<FIVE_BITS>::HEADER_BYTES + lane() % 4 * 32 + 16 * half);
            if constexpr (FIVE_BITS) {
                load_words<4, 16>(fifths, block + 16 + 16 * half);
            }
        }

        // Codes 4w + odd and 4w + odd + 2 of quarter i. Q4_K's high nibbles stay where they are.
        SSD_DEVICE uint32_t pair(int w, int i, int odd) const {
            if constexpr (FIVE_BITS) {
                const uint32_t turned = __funnelshift_r(fifths[w], fifths[w], lane() % 4 * 2 + i - 4);
                return ptx::select_bits(NIBBLES, nibbles[w] >> 4 * i, turned) >> 8 * odd & 0x001f001f;
            } else {
                return nibbles[w] >> 8 * odd & 0x000f000f << 4 * i;
            }
        }

        uint32_t nibbles[4], fifths[4];
    };

    uint32_t column_sums[2]; // of the lane's two quarters, in two terms
};

// Q6_K, with an interleaved operand. A code is a subnormal, and one fma takes off its
// zero and applies the 8-bit scale.
template <> class Engine<Q6KBlocks> {
  public:
    static constexpr float UNIT = 0x1p19f;

    SSD_DEVICE Engine(const Operand &, int, const void *) {}

    SSD_DEVICE void multiply(float (&sums)[4], const char * first, const char * second, const Operand & x) const {
        const int shift = ptx::shared_address(first) & 2;
        const InterleavedQ6K rows[2] = {{first, shift}, {second, shift}};
        float chains[2][4] = {};
        SSD_UNROLL
        for (int step = 0; step < 2; ++step) {
            uint32_t scales[2][2], zeros[2][2];
            SSD_UNROLL
            for (int i = 0; i < 4; ++i) {
                const uint32_t biased = rows[i / 2].biased_scales(step, i % 2);
                scales[i / 2][i % 2] = fma_pairs(biased, 0x50005000, 0xf880f880); // times 32
                zeros[i / 2][i % 2] = multiply_pairs(scales[i / 2][i % 2], 0x80208020);
            }
            SSD_UNROLL
            for (int u = 0; u < 2; ++u) {
                uint32_t codes[2][4];
                SSD_UNROLL
                for (int r = 0; r < 2; ++r) {
                    rows[r].get(codes[r], step, u);
                }
                SSD_UNROLL
                for (int j = 0; j < 4; ++j) {
                    const auto weights = [&](int r, int odd) {
                        return fma_pairs(__byte_perm(codes[r][j], 0, odd ? 0x4341 : 0x4240),
                                         twice(scales[r][j / 2], j % 2), twice(zeros[r][j / 2], j % 2));
                    };
                    mma(chains[j % 2], weights(0, 0), weights(1, 0), weights(0, 1), weights(1, 1),
                        x.words + 16 * step + 4 * j + 2 * u);
                }
            }
        }
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            sums[i] = (chains[0][i] + chains[1][i]) * float_of(rows[i / 2].factor());
        }
    }
};

// MXFP4. Spread over an F16 value, a nibble is its level times 2^-14. Its scale is taken relative to the largest of the
// row's panel, so the product is exact unless that is over 2^24 times as large.
template <> class Engine<Mxfp4Blocks> {
  public:
    static constexpr float UNIT = 0.5f;

    SSD_DEVICE Engine(const Operand &, int n_column, const void *)
        : exponent_mask(lane() % 4 * 2 * QUARTER < n_column ? 0xff : 0) {}

    SSD_DEVICE void multiply(float (&sums)[4], const char * first, const char * second, const Operand & x) const {
        constexpr int BYTES = 17, TOP = 30; // of a block; and the largest exponent of an F16 value, with its bias
        const int own = lane() % 4 * 2 * BYTES, shift = (ptx::shared_address(first) + own) & 2;
        uint32_t nibbles[2][8];
        int exponents[2][2], most[2];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const uint32_t * const words = reinterpret_cast<const uint32_t *>((r ? second : first) + own - shift);
            SSD_UNROLL
            for (int w = 0; w < 8; ++w) {
                nibbles[r][w] = __funnelshift_rc(words[w], words[w + 1], 8 * (shift + 1 + w / 4));
            }
            exponents[r][0] = words[0] >> 8 * shift & exponent_mask;
            exponents[r][1] = words[4] >> 8 * (shift + 1) & exponent_mask;
            most[r] = greater(exponents[r][0], exponents[r][1]);
            most[r] = greater(most[r], __shfl_xor_sync(ALL_LANES, most[r], 1));
            most[r] = greater(most[r], __shfl_xor_sync(ALL_LANES, most[r], 2));
        }
        float chains[2][4] = {};
        SSD_UNROLL
        for (int i = 0; i < 2; ++i) {
            uint32_t scales[2];
            SSD_UNROLL
            for (int r = 0; r < 2; ++r) {
                scales[r] = greater(exponents[r][i] - most[r] + TOP, 0) * (exponent_mask ? 0x04000400 : 0);
            }
            SSD_UNROLL
            for (int w = 0; w < 8; ++w) {
                const auto weights = [&](int r, int odd) {
                    const uint32_t word = nibbles[r][4 * i + w % 4];
                    const uint32_t bytes = w < 4 ? ptx::select_bits(0x80808080, word * 16, word * 2)
                                                 : ptx::select_bits(0x80808080, word, word >> 3);
                    return multiply_pairs((odd ? bytes : bytes * 256) & 0x8e008e00, scales[r]);
                };
                mma(chains[w % 2], weights(0, 0), weights(1, 0), weights(0, 1), weights(1, 1),
                    x.words + 16 * i + 2 * w);
            }
        }
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            sums[i] = (chains[0][i] + chains[1][i]) * __uint_as_float(most[i / 2] << 23);
        }
    }

  private:
    uint32_t exponent_mask; // 0 past the row
};

// A format's engine for one panel of the weights, whose sums it gives in their own units.
template <class Format> class Multiplier {
  public:
    SSD_DEVICE Multiplier(const Operand & x, const Weights & weights, int panel)
        : x(x), engine(x, weights.n_column - panel * PANEL, weights.codebook),
          units{x.units[0] * Engine<Format>::UNIT, x.units[1] * Engine<Format>::UNIT} {}

    SSD_DEVICE float4 operator()(const char * first, const char * second) const {
        float sums[4];
        engine.multiply(sums, first, second, x);
        return {sums[0] * units[0], sums[1] * units[1], sums[2] * units[0], sums[3] * units[1]};
    }

  private:
    const Operand & x;
    Engine<Format> engine;
    float units[2];
};

SSD_DEVICE bool wants_interleaved(WeightType type) { return type == WeightType::Q6_K; }

} // namespace ssd::matmul::few
