#pragma once

#include "emulator.h"
#include "small_floats.h"

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cuda_runtime.h>

namespace ssd::ptx {

inline float exp2(float x) {
    const float y = std::exp2(x) * emulator::error_of_scale();
    return y < FLT_MIN ? 0 : y;
}

inline float reciprocal(float x) {
    const float y = 1 / x;
    return std::abs(y) < FLT_MIN ? 0 : y;
}

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

inline uint32_t max_over_warp(uint32_t own) {
    for (int distance = 1; distance < emulator::LANES; distance *= 2) {
        own = std::max(own, __shfl_xor_sync(~0u, own, distance));
    }
    return own;
}

inline uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) { return (a & mask) | (b & ~mask); }

inline int dot_low_bytes(uint32_t pair, uint32_t bytes, int c) {
    const int sum = int16_t(pair) * uint8_t(bytes) + int16_t(pair >> 16) * uint8_t(bytes >> 8);
    return c + int(sum * double(emulator::error_of_scale()));
}

inline int dot_high_bytes(uint32_t pair, uint32_t bytes, int c) { return dot_low_bytes(pair, bytes >> 16, c); }

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t choices) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i, choices >>= 4) {
        const auto byte = int8_t((uint64_t(high) << 32 | low) >> 8 * (choices & 7));
        bytes |= uint32_t(uint8_t(choices & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return bytes;
}

// It rounds to F32 first, which the hardware does not.
inline uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
    using emulator::BF16;
    const auto half = [&](int shift) -> uint32_t {
        return BF16::encode(std::fma(BF16::decode(a >> shift), BF16::decode(b >> shift), BF16::decode(c >> shift)));
    };
    return half(0) | half(16) << 16;
}

} // namespace ssd::ptx
