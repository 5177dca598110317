// The formats whose blocks have 32 or 64 weights. A row may end within a step.

#pragma once

#include "weights/codes.cuh"

namespace ssd::cuda {

template <int QUARTER_BYTES, int ALIGNED> struct OnePiece {
    static constexpr int ALIGNMENT = ALIGNED, N_PIECE = 1;

    SSD_ANYWHERE static constexpr Piece piece(int, int step) { return {step * 4 * QUARTER_BYTES, 4 * QUARTER_BYTES}; }
};

// Q4_0, IQ4_NL, Q5_0 and Q8_0: an F16 scale, then N_WORD words.
template <WeightType TYPE, int N_WORD> struct SmallBlocks : OnePiece<2 + 4 * N_WORD, 2> {
    struct Block {
        // It begins `shift` bytes, 0 or 2, into the first word.
        SSD_DEVICE Block(const uint32_t * aligned, int shift) : scale(half_of(aligned[0] >> 8 * shift)) {
            SSD_UNROLL
            for (int i = 0; i < N_WORD; ++i) {
                payload[i] = __funnelshift_rc(aligned[i], aligned[i + 1], 16 + 8 * shift);
            }
        }

        __half scale;
        uint32_t payload[N_WORD];
    };

    SSD_DEVICE static Block block_at(const char * blocks, int number) {
        const char * block = blocks + number * (2 + 4 * N_WORD);
        const int shift = uintptr_t(block) & 2;
        return {reinterpret_cast<const uint32_t *>(block - shift), shift};
    }

    template <class T> SSD_DEVICE static Codes<T> decode(const char * const * pieces, Place place) {
        return codes_of<T>(block_at(pieces[0], place.quarter));
    }

    template <class T> SSD_DEVICE static Codes<T> decode_words(const uint32_t * aligned, int shift) {
        return codes_of<T>({aligned, shift});
    }

    template <class T> SSD_DEVICE static Codes<T> codes_of(const Block & block) {
        const uint32_t * const payload = block.payload;
        Codes<T> codes{};
        codes.set_scale(rounded<T>(block.scale));
        if constexpr (TYPE == WeightType::Q4_0) {
            codes.zero = 8;
            split_nibbles(codes.words, payload);
        } else if constexpr (TYPE == WeightType::IQ4_NL) {
            look_up_nibbles<Iq4Levels>(codes, payload);
        } else if constexpr (TYPE == WeightType::Q5_0) {
            codes.zero = 16;
            split_nibbles(codes.words, payload + 1);
            add_fifth_bits(codes.words, payload[0]);
        } else {
            codes.zero = 128;
            SSD_UNROLL
            for (int w = 0; w < 8; ++w) {
                codes.words[w] = payload[w] ^ 0x80808080;
            }
        }
        return codes;
    }
};

// Q4_1 and Q5_1: an F16 scale and least value, for Q5_1 the fifth bits, and nibbles.
template <bool FIVE_BITS> struct SmallBlocksWithMinima : OnePiece<FIVE_BITS ? 24 : 20, FIVE_BITS ? 8 : 4> {
    template <class T> SSD_DEVICE static Codes<T> decode(const char * const * pieces, Place place) {
        uint32_t block[5 + FIVE_BITS];
        load_words<5 + FIVE_BITS, FIVE_BITS ? 8 : 4>(block, pieces[0] + place.quarter * int(sizeof block));
        Codes<T> codes{};
        codes.zero = FIVE_BITS ? 16 : 8;
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            codes.set_line(half, float_of(block[0]), -float_of(block[0] >> 16));
        }
        split_nibbles(codes.words, block + 1 + FIVE_BITS);
        if constexpr (FIVE_BITS) {
            add_fifth_bits(codes.words, block[1]);
        }
        return codes;
    }
};

// A block of MXFP4 on its way to BF16, in two thirds of the instructions that Codes would take. Its scale is a power of
// two, so one multiply-add is exact. Scales from 2^122 on overflow in it.
class Mxfp4Codes {
  public:
    Mxfp4Codes() = default;

    // No code has its top bit, so each half of the table gives zeros for the other's nibbles.
    SSD_DEVICE Mxfp4Codes(uint32_t exponent, const uint32_t (&nibbles)[4])
        : scale(ptx::fma_bf16(exponent * 0x00800080, 0x3f003f00, 0)),   // times 1/2
          offset(ptx::fma_bf16(exponent * 0x00800080, 0xc290c290, 0)) { // times -(128 + ZERO) / 2
        static_assert(Fp4Levels::ZERO == 16);
        // Blocks have one dimension, which ptxas does not know. Constants it would load again for each permutation.
        const auto table = [](int w) { return table_word<Fp4Levels>(w) + (w % 2 ? 0 : threadIdx.y); };
        SSD_UNROLL
        for (int i = 0; i < 8; ++i) {
            const uint32_t choices = nibbles[i / 2] >> i % 2 * 16;
            words[i] = ptx::permute(table(0), table(1), choices) + ptx::permute(table(2), table(3), choices ^ 0x8888);
        }
    }

    SSD_DEVICE void clear() { scale = offset = 0; }

    // As Codes::pair(), for the two codes from an even one on.
    SSD_DEVICE uint32_t pair(int w, int first, int) const {
        const uint32_t biased = __byte_perm(0x43434343, words[w % 4 * 2 + first / 2], w < 4 ? 0x0604 : 0x0705);
        return ptx::fma_bf16(biased, scale, offset);
    }

  private:
    uint32_t words[8]; // a byte for each nibble, in their order in memory
    uint32_t scale, offset;
};

// A byte of exponent, and nibbles.
struct Mxfp4Blocks : OnePiece<17, 1> {
    template <class T> SSD_DEVICE static auto decode(const char * const * pieces, Place place) {
        const char * block = pieces[0] + place.quarter * 17;
        const int shift = uintptr_t(block) & 3;
        const uint32_t * aligned = reinterpret_cast<const uint32_t *>(block - shift);
        uint32_t nibbles[4];
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            nibbles[i] = __funnelshift_rc(aligned[i], aligned[i + 1], 8 + 8 * shift);
        }
        const uint32_t exponent = aligned[0] >> 8 * shift & 0xff;
        if constexpr (std::is_same_v<T, __nv_bfloat16>) {
            return Mxfp4Codes(exponent, nibbles);
        } else {
            Codes<T> codes{};
            codes.set_scale(rounded<T>(0.5f * __uint_as_float(exponent << 23)));
            look_up_nibbles<Fp4Levels>(codes, nibbles);
            return codes;
        }
    }
};

// Blocks of 64: four unsigned E4M3 scales, each for 16 weights in 8 bytes of nibbles.
struct Nvfp4Blocks : OnePiece<18, 4> {
    template <class T> SSD_DEVICE static Codes<T> decode(const char * const * pieces, Place place) {
        const uint32_t * block = reinterpret_cast<const uint32_t *>(pieces[0]) + place.quarter / 2 * 9;
        const uint32_t scales = block[0] >> place.quarter % 2 * 16;
        Codes<T> codes{};
        codes.zero = Fp4Levels::ZERO;
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            // As the top of an F16 value it is 256 times too small. The host takes its NaN for zero.
            const uint32_t bits = scales >> 8 * half & 0x7f;
            codes.scale[half] = rounded<T>(bits == 0x7f ? 0 : 128 * float_of(bits << 7));
            SSD_UNROLL
            for (int i = 0; i < 2; ++i) {
                look_up_nibbles<Fp4Levels>(codes.words[4 * half + i], codes.words[4 * half + 2 + i],
                                           block[1 + place.quarter % 2 * 4 + 2 * half + i]);
            }
        }
        return codes;
    }
};

} // namespace ssd::cuda
