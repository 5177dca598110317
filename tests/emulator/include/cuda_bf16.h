#pragma once

#include "cuda_runtime.h"
#include "small_floats.h"

struct __nv_bfloat16 {
    __nv_bfloat16() = default;
    explicit __nv_bfloat16(float x) : code(emulator::BF16::encode(x)) {}

    uint16_t code;
};

struct __nv_bfloat162 {
    __nv_bfloat16 x, y;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 x) { return x.code; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return __nv_bfloat16(x); }
inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
    return {__float2bfloat16_rn(x), __float2bfloat16_rn(y)};
}
inline __nv_bfloat162 __float22bfloat162_rn(float2 pair) { return __floats2bfloat162_rn(pair.x, pair.y); }
