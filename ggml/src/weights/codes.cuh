// What every quantized format decodes to, and the pieces of work that the formats share.

#pragma once

#include "arch/ptx/math.cuh"
#include "arch/tiles.cuh"
#include "weights/types.h"

#include <cuda_bf16.h>
#include <type_traits>

namespace ssd::cuda {

constexpr int QUARTER = 32;

// Which 32 weights of a row to decode.
struct Place {
    int step, quarter;
    const void * codebook; // for the types that have one
};

template <class T> SSD_DEVICE T rounded(float value) { return T(value); }
template <class T> SSD_DEVICE T rounded(__half value) {
    if constexpr (std::is_same_v<T, __half>) {
        return value;
    } else {
        return T(__half2float(value));
    }
}

// With 0x64 as its high byte, a code is the F16 value 1024 + code.
constexpr uint32_t EXPONENTS = 0x64646464;

// For a whole warp: the same, as a value that ptxas cannot see through. A byte permutation has one immediate, and where
// that is this constant, its selector is loaded into a register again and again.
SSD_DEVICE uint32_t held_exponents() {
    const uint32_t own = lane() % 2 ? EXPONENTS : 0;
    return own | __shfl_xor_sync(ALL_LANES, own, 1);
}

// Weight i is (byte i of `words` - zero) scale[i / 16] - minimum[i / 16]. T is __half or __nv_bfloat16, or float
// where pair() is not used.
template <class T> struct Codes {
    uint32_t words[8];
    int zero; // 128 where a code takes all 8 bits
    T scale[2], minimum[2];

    SSD_DEVICE void set_scale(T both) { scale[0] = scale[1] = both; }
    SSD_DEVICE void clear() { scale[0] = scale[1] = minimum[0] = minimum[1] = T(); }

    // For weights that are code * factor - offset. About the middle code, the scale's rounding cancels over a block,
    // and the minimum is small.
    SSD_DEVICE void set_line(int half, float factor, float offset) {
        scale[half] = rounded<T>(factor);
        minimum[half] = rounded<T>(offset - factor * zero);
    }

    // Codes 4w + first and 4w + second.
    SSD_DEVICE uint32_t pair(int w, int first, int second, [[maybe_unused]] uint32_t exponents = EXPONENTS) const {
        const int bytes = 0x4040 + first + (second << 8);
        if constexpr (std::is_same_v<T, __half>) {
            const uint32_t biased = __byte_perm(words[w], exponents, bytes);
            const __half2 centred =
                __hsub2(reinterpret_cast<const __half2 &>(biased), __float2half2_rn(1024.0f + zero));
            const __half2 value = __hfma2(centred, __half2half2(scale[w / 4]), __half2half2(__hneg(minimum[w / 4])));
            return reinterpret_cast<const uint32_t &>(value);
        } else {
            // With 0x43, 7 bits of it are the BF16 value 128 + code. An eighth chooses between taking 128 and 256 off.
            const uint32_t biased = __byte_perm(0x43434343, words[w], 0x0404 + first + (second << 8));
            const uint32_t low = zero == 128 ? biased & 0xff7fff7f : biased;
            const uint32_t origin = zero == 128 ? (biased & 0xff80ff80) ^ 0x00800080 : (0x4300 + zero) * 0x10001;
            const uint32_t centred = ptx::fma_bf16(origin, 0xbf80bf80, low);
            return ptx::fma_bf16(centred, __bfloat16_as_ushort(scale[w / 4]) * 0x10001u,
                                 (__bfloat16_as_ushort(minimum[w / 4]) ^ 0x8000) * 0x10001u);
        }
    }

    // Codes 8i to 8i + 7, in order.
    SSD_DEVICE uint4 eight(int i) const {
        return {pair(2 * i, 0, 1), pair(2 * i, 2, 3), pair(2 * i + 1, 0, 1), pair(2 * i + 1, 2, 3)};
    }
};

struct Piece {
    int offset, bytes;
};

constexpr uint32_t NIBBLES = 0x0f0f0f0f;

SSD_DEVICE __half half_of(uint32_t bits) { return __ushort_as_half(uint16_t(bits)); }
SSD_DEVICE float float_of(uint32_t half_bits) { return __half2float(half_of(half_bits)); }

template <class T> SSD_DEVICE T times(uint32_t half_bits, int factor) {
    if constexpr (std::is_same_v<T, __half>) {
        return __hmul(half_of(half_bits), __int2half_rn(factor));
    } else {
        return T(float_of(half_bits) * float(factor));
    }
}

template <int N, int ALIGNMENT> SSD_DEVICE void load_words(uint32_t (&words)[N], const char * from) {
    if constexpr (ALIGNMENT < 4) {
        const int shift = uintptr_t(from) & (4 - ALIGNMENT);
        const uint32_t * aligned = reinterpret_cast<const uint32_t *>(from - shift);
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * shift);
        }
    } else {
        using Vector = std::conditional_t<ALIGNMENT == 16, uint4, std::conditional_t<ALIGNMENT == 8, uint2, uint32_t>>;
        SSD_UNROLL
        for (int i = 0; i < N * 4 / ALIGNMENT; ++i) {
            const Vector vector = reinterpret_cast<const Vector *>(from)[i];
            memcpy(words + i * ALIGNMENT / 4, &vector, sizeof vector);
        }
    }
}

// Sixteen bytes hold codes 0 to 15 in their low nibbles, and the rest in their high ones.
SSD_DEVICE void split_nibbles(uint32_t (&words)[8], const uint32_t * packed) {
    SSD_UNROLL
    for (int w = 0; w < 8; ++w) {
        words[w] = packed[w % 4] >> w / 4 * 4 & NIBBLES;
    }
}

// `bits` has each code's fifth bit. The product moves four of them to a byte each.
SSD_DEVICE void add_fifth_bits(uint32_t (&words)[8], uint32_t bits) {
    const uint32_t fifths[2] = {bits & NIBBLES, bits >> 4 & NIBBLES};
    SSD_UNROLL
    for (int w = 0; w < 8; ++w) {
        words[w] |= __byte_perm(fifths[w % 2], 0, 0x4440 + w / 2) * 0x02040810 & 0x10101010;
    }
}

// The values that a nibble stands for, and the code of zero.
struct Iq4Levels {
    static constexpr int ZERO = 128;
    SSD_DEVICE static constexpr int at(int i) {
        constexpr int LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
        return LEVELS[i];
    }
};

// Twice E2M1's: a sign, two bits of exponent and one of mantissa.
struct Fp4Levels {
    static constexpr int ZERO = 16;
    SSD_DEVICE static constexpr int at(int i) {
        return (i < 8 ? 1 : -1) * (i % 8 < 2 ? i % 2 : (2 + i % 2) << i % 8 / 2 >> 1);
    }
};

// The codes of the nibbles 4w to 4w + 3.
template <class Levels> SSD_DEVICE uint32_t table_word(int w) {
    uint32_t word = 0;
    SSD_UNROLL
    for (int i = 0; i < 4; ++i) {
        word |= uint32_t(Levels::at(4 * w + i) + Levels::ZERO) << i * 8;
    }
    return word;
}

// The codes of a word's low nibbles, and of its high ones.
template <class Levels> SSD_DEVICE void look_up_nibbles(uint32_t & low, uint32_t & high, uint32_t packed) {
    const uint32_t table[] = {table_word<Levels>(0), table_word<Levels>(1), table_word<Levels>(2),
                              table_word<Levels>(3)};
    const uint32_t within = packed & 0x77777777, which = (packed >> 1 & 0x44444444) | 0x32103210;
    uint32_t found[2];
    SSD_UNROLL
    for (int h = 0; h < 2; ++h) {
        found[h] = __byte_perm(__byte_perm(table[0], table[1], within >> 16 * h),
                               __byte_perm(table[2], table[3], within >> 16 * h), which >> 16 * h);
    }
    low = __byte_perm(found[0], found[1], 0x6420);
    high = __byte_perm(found[0], found[1], 0x7531);
}

// As split_nibbles().
template <class Levels, class T> SSD_DEVICE void look_up_nibbles(Codes<T> & codes, const uint32_t * packed) {
    codes.zero = Levels::ZERO;
    SSD_UNROLL
    for (int w = 0; w < 4; ++w) {
        look_up_nibbles<Levels>(codes.words[w], codes.words[w + 4], packed[w]);
    }
}

// Shared memory holds each of a row's pieces as the aligned 16-byte units that cover it.
template <class Format> SSD_ANYWHERE constexpr int first_unit(int piece) {
    int units = 0;
    for (int i = 0; i < piece; ++i) {
        units += ceil_div(Format::piece(i, 0).bytes + 16 - Format::ALIGNMENT, 16);
    }
    return units;
}

} // namespace ssd::cuda
