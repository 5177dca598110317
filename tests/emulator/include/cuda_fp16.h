#pragma once

#include "cuda_runtime.h"
#include "small_floats.h"

struct __half {
    __half() = default;
    explicit __half(float x) : code(emulator::F16::encode(x)) {}

    uint16_t code;
};

struct __half2 {
    __half x, y;
};

inline __half __ushort_as_half(uint16_t code) { return reinterpret_cast<const __half &>(code); }
inline uint16_t __half_as_ushort(__half x) { return x.code; }
inline __half __float2half_rn(float x) { return __half(x); }
inline float __half2float(__half x) { return emulator::F16::decode(x.code); }
inline __half2 __floats2half2_rn(float x, float y) { return {__float2half_rn(x), __float2half_rn(y)}; }
inline __half2 __float22half2_rn(float2 pair) { return __floats2half2_rn(pair.x, pair.y); }
inline float __low2float(__half2 pair) { return __half2float(pair.x); }
inline float __high2float(__half2 pair) { return __half2float(pair.y); }
inline __half2 __half2half2(__half x) { return {x, x}; }
inline __half2 __low2half2(__half2 pair) { return {pair.x, pair.x}; }
inline __half2 __high2half2(__half2 pair) { return {pair.y, pair.y}; }
inline __half2 __float2half2_rn(float x) { return __floats2half2_rn(x, x); }
inline __half __int2half_rn(int x) { return __half(float(x)); }

// These round to F32 first, which the hardware does not.
inline __half __hneg(__half x) { return __half(-__half2float(x)); }
inline __half __hmul(__half a, __half b) { return __half(__half2float(a) * __half2float(b)); }

inline __half2 __hmul2(__half2 a, __half2 b) { return {__hmul(a.x, b.x), __hmul(a.y, b.y)}; }

inline __half2 __hsub2(__half2 a, __half2 b) {
    return __floats2half2_rn(__low2float(a) - __low2float(b), __high2float(a) - __high2float(b));
}

inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
    return __floats2half2_rn(__low2float(a) * __low2float(b) + __low2float(c),
                             __high2float(a) * __high2float(b) + __high2float(c));
}
