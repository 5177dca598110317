// A lane's 64 weights of a row's step, as pairs of F16 values. Lane 4g + q has the columns from 64q on.
//
//     load(i)     before the pairs of its quarter i, 0 or 1
//     pair(w, h)  that quarter's weights 4w + h and 4w + h + 2

#pragma once

#include "matmul/cuda/few_engines.cuh"

namespace ssd::matmul::batch {

using few::as_pair, few::as_word, few::fma_pairs, few::multiply_pairs, few::twice;

SSD_DEVICE uint32_t less(uint32_t pair, float both) { return as_word(__hsub2(as_pair(pair), __float2half2_rn(both))); }

// What all of a lane's rows and steps have in common. For a whole warp.
struct Decoding {
    SSD_DEVICE explicit Decoding(const void * codebook)
        : codebook(codebook), exponents(held_exponents()), origins{exponents & 0xff00ff00, origins[0] ^ 0x30003000} {}

    // A nibble under an exponent is the F16 value 1024 + code, or if it is a byte's high one 64 + code. This gives
    // those of bytes h and h + 2, less 8.
    SSD_DEVICE uint32_t centred(uint32_t word, int h, int is_high) const {
        const uint32_t biased = ptx::select_bits(0x000f000f << 4 * is_high, word >> 8 * h, origins[is_high]);
        return less(biased, is_high ? 72 : 1032);
    }

    const void * codebook;
    uint32_t exponents, origins[2];
};

// Any format, by its decoder.
template <class Format> class Row {
  public:
    SSD_DEVICE Row(const char * step, bool is_past_end, const Decoding & d)
        : step(step), is_past_end(is_past_end), d(d) {}

    SSD_DEVICE void load(int i) { codes = few::decode_quarter<Format>(step, i, is_past_end, d.codebook); }
    SSD_DEVICE uint32_t pair(int w, int h) const { return codes.pair(w, h, h + 2, d.exponents); }

  private:
    const char * step;
    bool is_past_end;
    const Decoding & d;
    Codes<__half> codes;
};

template <> class Row<SmallBlocks<WeightType::Q4_0, 4>> {
  public:
    SSD_DEVICE Row(const char * step, bool is_past_end, const Decoding & d)
        : words(reinterpret_cast<const uint32_t *>(step) + 9 * (lane() % 4)), is_past_end(is_past_end), d(d) {}

    SSD_DEVICE void load(int i) {
        const SmallBlocks<WeightType::Q4_0, 4>::Block block(words + 4 * i, 2 * i);
        memcpy(nibbles, block.payload, sizeof nibbles);
        scale = is_past_end ? __half() : block.scale;
    }

    SSD_DEVICE uint32_t pair(int w, int h) const {
        return multiply_pairs(d.centred(nibbles[w % 4], h, w / 4), as_word(__half2half2(scale)));
    }

  private:
    const uint32_t * words;
    bool is_past_end;
    const Decoding & d;
    uint32_t nibbles[4];
    __half scale;
};

// Q4_K. The lane's two quarters are the low and the high nibbles of the same bytes. As in Codes::set_line(), the
// minima take up what the scales' rounding does to the middle code.
template <> class Row<BlocksWithMinima<false>> {
  public:
    SSD_DEVICE Row(const char * step, bool, const Decoding & d) : bytes(step + 16 + 32 * (lane() % 4)), d(d) {
        const uint4 header = *reinterpret_cast<const uint4 *>(step);
        const uint32_t sixes = few::scales_and_minima(header), factor = twice(header.x, 0);
        const auto number = [&](uint32_t which, uint32_t sign, uint32_t origin) {
            return fma_pairs(__byte_perm(sixes, d.exponents, which), sign, origin);
        };
        const uint32_t steps = number(0x4240, 0x3c003c00, 0xe400e400), less = number(0x4341, 0xbc00bc00, 0x64006400);
        scales = multiply_pairs(steps, factor);
        const uint32_t eights = multiply_pairs(scales, 0x48004800);
        const uint32_t errors = fma_pairs(steps, factor, multiply_pairs(scales, 0xbc00bc00));
        offsets = fma_pairs(errors, 0x48004800, fma_pairs(less, twice(header.x, 1), eights));
    }

    SSD_DEVICE void load(int i) {
        quarter = i;
        load_words<8, 16>(nibbles, bytes);
    }

    SSD_DEVICE uint32_t pair(int w, int h) const {
        return fma_pairs(d.centred(nibbles[w], h, quarter), twice(scales, quarter), twice(offsets, quarter));
    }

  private:
    const char * bytes;
    const Decoding & d;
    uint32_t nibbles[8], scales, offsets;
    int quarter;
};

// Q6_K, with interleaved operands. In place of quarters it has the block's halves, and w counts their products.
template <> class Row<Q6KBlocks> {
  public:
    SSD_DEVICE Row(const char * step, bool, const Decoding & d)
        : block(step, ptx::shared_address(step) & 2), factor(block.factor()), d(d) {}

    SSD_DEVICE void load(int half) {
        SSD_UNROLL
        for (int i = 0; i < 2; ++i) {
            block.get(codes[i], half, i);
            scales[i] = multiply_pairs(less(block.biased_scales(half, i), 1152), twice(factor, 0));
        }
    }

    SSD_DEVICE uint32_t pair(int w, int h) const {
        const uint32_t biased = __byte_perm(codes[w % 2][w / 2], d.exponents, h ? 0x4341 : 0x4240);
        return multiply_pairs(less(biased, 1056), twice(scales[w / 4], w / 2 % 2));
    }

  private:
    few::InterleavedQ6K block;
    uint32_t factor, codes[2][4], scales[2];
    const Decoding & d;
};

} // namespace ssd::matmul::batch
