// Arithmetic. The special function unit's is good to two units in the last place, and its subnormals become zero.

#pragma once

#include <cstdint>

namespace ssd::ptx {

__device__ __forceinline__ float exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ float reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// NaN if either is (Ampere and later).
__device__ __forceinline__ float max_or_nan(float a, float b) {
    float most;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
    return most;
}

// For a whole warp (Ampere and later).
__device__ __forceinline__ uint32_t max_over_warp(uint32_t own) {
    uint32_t most;
    asm volatile("redux.sync.max.u32 %0, %1, 0xffffffff;" : "=r"(most) : "r"(own));
    return most;
}

// The bits of a where the mask is set, and those of b elsewhere. ptxas does not always find this one instruction.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
    uint32_t d;
    asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(d) : "r"(a), "r"(b), "r"(mask));
    return d;
}

// c + the products of two signed 16-bit integers with the low or the high two of four unsigned bytes.
__device__ __forceinline__ int dot_low_bytes(uint32_t pair, uint32_t bytes, int c) {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(pair), "r"(bytes));
    return c;
}

__device__ __forceinline__ int dot_high_bytes(uint32_t pair, uint32_t bytes, int c) {
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(pair), "r"(bytes));
    return c;
}

// As __byte_perm(), but a choice of 8 or more gives eight copies of its byte's top bit.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t choices) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(choices));
    return bytes;
}

// a b + c, on pairs of BF16 values (Ampere and later).
__device__ __forceinline__ uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t d;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
}

} // namespace ssd::ptx
