// Activations for the CPU. `silu` has no call or branch, so that a loop over it is vectorised.

#pragma once

#include "runtime/arithmetic.h"
#include "runtime/cpu.h"

#include <cmath>
#include <cstring>

namespace ssd::cpu {

template <class To, class From> inline To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float softplus(float x) { return x > 20.0f ? x : std::log1p(std::exp(x)); }

// exp(x) = 2^n exp(r), with |r| <= ln(2) / 2 and exp(r) from its Taylor series. It saturates at |x| = 87.
inline float bounded_exp(float x) {
    constexpr float ROUNDER = 0x1.8p23f; // a sum with it keeps an integer in its low bits
    constexpr float LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;
    x = lesser(greater(x, -87.0f), 87.0f);
    const float shifted = x * float(M_LOG2E) + ROUNDER;
    const float n = shifted - ROUNDER;
    const float r = x - n * LN2_HIGH - n * LN2_LOW;
    const float high_terms = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    const float series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * high_terms)));
    return series * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
}

inline float silu(float x) { return x / (1.0f + bounded_exp(-x)); }

} // namespace ssd::cpu
