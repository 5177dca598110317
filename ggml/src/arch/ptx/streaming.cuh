// For a matrix that is read once, as its rows' consumers wait for operands that other blocks write.

#pragma once

#include "arch/ptx/copy.cuh"

namespace ssd::ptx {

// A TMA copy of a tile of a tensor with two axes, whose bytes the barrier already expects (Hopper and later). What lies
// outside the tensor arrives as zeros.
__device__ __forceinline__ void stream_tile([[maybe_unused]] uint32_t to, [[maybe_unused]] const void * map,
                                            [[maybe_unused]] int column, [[maybe_unused]] int row,
                                            [[maybe_unused]] uint32_t barrier, [[maybe_unused]] uint64_t policy) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.tensor.2d." SSD_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
                 : "memory");
#endif
}

// A ticket that orders nothing.
__device__ __forceinline__ unsigned draw_number(unsigned * counter, unsigned last) { return atomicInc(counter, last); }

__device__ __forceinline__ void count_up(unsigned * counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Returns once the counter has reached this. The thread then sees what was written before each count.
__device__ __forceinline__ void await_count(const unsigned * counter, unsigned count) {
    asm volatile("{ .reg .b32 value; .reg .pred is_less;\n"
                 "AGAIN: ld.acquire.gpu.global.b32 value, [%0];\n"
                 "setp.lt.u32 is_less, value, %1; @is_less bra AGAIN; }" ::"l"(counter),
                 "r"(count)
                 : "memory");
}

} // namespace ssd::ptx
