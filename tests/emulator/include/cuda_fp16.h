#pragma once

#include "cuda_runtime.h"
#include "small_floats.h"

struct __half {
    uint16_t code;
};

struct __half2 {
    __half x, y;
};

inline __half __ushort_as_half(uint16_t code) { return {code}; }
inline uint16_t __half_as_ushort(__half x) { return x.code; }
inline __half __float2half_rn(float x) { return {emulator::F16::encode(x)}; }
inline float __half2float(__half x) { return emulator::F16::decode(x.code); }
inline __half2 __floats2half2_rn(float x, float y) { return {__float2half_rn(x), __float2half_rn(y)}; }
inline __half2 __float22half2_rn(float2 pair) { return __floats2half2_rn(pair.x, pair.y); }
inline float __low2float(__half2 pair) { return __half2float(pair.x); }
inline float __high2float(__half2 pair) { return __half2float(pair.y); }
