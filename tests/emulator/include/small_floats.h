// Floating-point formats of 8 and 16 bits.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace emulator {

// With no infinity, the highest exponent holds numbers too, and only the code of all ones is NaN.
template <int EXPONENT_BITS, int FRACTION_BITS, bool HAS_INFINITY = true> struct SmallFloat {
    static constexpr int BITS = 1 + EXPONENT_BITS + FRACTION_BITS;
    static constexpr unsigned SIGN = 1u << (BITS - 1), ONE = 1u << FRACTION_BITS, HIGHEST = SIGN - ONE;
    static constexpr int LEAST_EXPONENT = 2 - (1 << (EXPONENT_BITS - 1));

    static float decode(unsigned code) { return VALUES[code % (2 * SIGN)]; }

    // To nearest, a tie to even. With no infinity, it stops at the largest number.
    static uint16_t encode(float value) {
        constexpr unsigned LIMIT = HAS_INFINITY ? HIGHEST : SIGN - 2;
        const unsigned sign = std::signbit(value) ? SIGN : 0;
        if (!std::isfinite(value)) {
            return std::isnan(value) ? SIGN - 1 : sign | LIMIT;
        }
        const int exponent = std::max(std::ilogb(value), LEAST_EXPONENT);
        const auto digits = unsigned(std::nearbyint(std::ldexp(std::fabs(value), FRACTION_BITS - exponent)));
        return sign | std::min((exponent - LEAST_EXPONENT) * ONE + digits, LIMIT);
    }

  private:
    static float magnitude(unsigned code) {
        if (HAS_INFINITY ? code >= HIGHEST : code == SIGN - 1) {
            return code == HIGHEST ? INFINITY : NAN;
        }
        const int above_least = std::max(int(code / ONE) - 1, 0);
        return std::ldexp(float(code - above_least * ONE), LEAST_EXPONENT + above_least - FRACTION_BITS);
    }

    static inline const std::vector<float> VALUES = [] {
        std::vector<float> values(2 * SIGN);
        for (unsigned code = 0; code < SIGN; ++code) {
            values[code] = magnitude(code);
            values[code + SIGN] = -values[code];
        }
        return values;
    }();
};

using F16 = SmallFloat<5, 10>;
using BF16 = SmallFloat<8, 7>;
using E4M3 = SmallFloat<4, 3, false>;

} // namespace emulator
