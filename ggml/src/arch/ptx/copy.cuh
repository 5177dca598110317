// Global memory: addresses, stores, and asynchronous copies to shared memory by cp.async (Ampere and later) and TMA
// (Hopper and later).

#pragma once

#include <cstdint>

// Where TMA copies go. From CUDA 12.8 on this can name the block's own memory. An RTX 50 reaches a cluster's only
// through a call into the driver, which then sets gigabytes aside for stacks.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define SSD_OWN_SHARED "shared::cta"
#else
#define SSD_OWN_SHARED "shared::cluster"
#endif

namespace ssd::ptx {

// pointer + stride * count, which the compiler does not rearrange.
__device__ __forceinline__ char * advance(char * pointer, int stride, int count) {
    char * result;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(result) : "r"(stride), "r"(count), "l"(pointer));
    return result;
}

__device__ __forceinline__ const char * advance(const char * pointer, uint32_t bytes) {
    const char * result;
    asm("mad.wide.u32 %0, %1, 1, %2;" : "=l"(result) : "r"(bytes), "l"(pointer));
    return result;
}

// To global memory, with no branch.
__device__ __forceinline__ void store_pair(void * to, float a, float b, bool wanted) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted st.global.v2.f32 [%0], {%1, %2}; }" ::"l"(to),
                 "f"(a), "f"(b), "r"(int(wanted)));
}

__device__ __forceinline__ void store_word(void * to, uint32_t word, bool wanted) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.global.b32 [%0], %1; }" ::"l"(to),
                 "r"(word), "r"(int(wanted)));
}

// These give zeros, unless it is wanted.
__device__ __forceinline__ uint32_t load_word(const void * from, bool wanted) {
    uint32_t word = 0;
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted ld.global.b32 %0, [%1]; }"
                 : "+r"(word)
                 : "l"(from), "r"(int(wanted)));
    return word;
}

__device__ __forceinline__ float2 load_pair(const void * from, bool wanted) {
    float2 v{};
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted ld.global.v2.f32 {%0, %1}, [%2]; }"
                 : "+f"(v.x), "+f"(v.y)
                 : "l"(from), "r"(int(wanted)));
    return v;
}

// It bypasses the L1 cache.
__device__ __forceinline__ float4 load_quad(const void * from, bool wanted) {
    float4 v{};
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                 : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
                 : "l"(from), "r"(int(wanted)));
    return v;
}

__device__ __forceinline__ void prefetch(const void * from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

__device__ __forceinline__ void prefetch_bulk([[maybe_unused]] const void * from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// 16 aligned bytes. Unless `valid`, it writes zeros and reads nothing.
__device__ __forceinline__ void copy_async(uint32_t to, const void * from, bool valid = true) {
    asm volatile(
        "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, ignore; }" ::"r"(to),
        "l"(from), "r"(int(valid))
        : "memory");
}

// The same, and the L2 cache also fetches the 128 or 256 bytes around them.
template <int AHEAD> __device__ __forceinline__ void copy_async_ahead(uint32_t to, const void * from, bool valid) {
    asm volatile("{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0; cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, "
                 "ignore; }" ::"r"(to),
                 "l"(from), "r"(int(valid)), "n"(AHEAD)
                 : "memory");
}

// 4 or 8 aligned bytes.
template <int BYTES> __device__ __forceinline__ void copy_few_async(uint32_t to, const void * from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES) : "memory");
}

// This thread's arrival at the barrier, once its copies so far are done.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> __device__ __forceinline__ void copy_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The barrier's phase does not complete until the bytes have arrived.
__device__ __forceinline__ void copy_bulk([[maybe_unused]] uint32_t to, [[maybe_unused]] const void * from,
                                          [[maybe_unused]] int bytes, [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
                 "cp.async.bulk." SSD_OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
#endif
}

// The same for bytes that are read once: they are the first that the L2 cache gives up.
__device__ __forceinline__ void stream_bulk([[maybe_unused]] uint32_t to, [[maybe_unused]] const void * from,
                                            [[maybe_unused]] int bytes, [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                 "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
                 "cp.async.bulk." SSD_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
                 "[%3], policy; }" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
#endif
}

// For a whole warp: true in one lane, from which ptxas then issues TMA copies with no loop over the lanes.
__device__ __forceinline__ bool elect_one() {
    uint32_t is_elected = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(is_elected));
#endif
    return is_elected;
}

// The L2 cache's policy for bytes that are read once.
__device__ __forceinline__ uint64_t evict_first() {
    uint64_t policy = 0;
#if __CUDA_ARCH__ >= 900
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#endif
    return policy;
}

// A TMA copy of bytes that the barrier already expects.
__device__ __forceinline__ void copy_expected([[maybe_unused]] uint32_t to, [[maybe_unused]] const void * from,
                                              [[maybe_unused]] int bytes, [[maybe_unused]] uint32_t barrier,
                                              [[maybe_unused]] uint64_t policy) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk." SSD_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
                 "[%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
                 : "memory");
#endif
}

// A proxy fence: it orders this thread's reads and writes of shared memory before those of TMA and wgmma.
__device__ __forceinline__ void proxy_fence_shared() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// The same for the writes to global memory that this thread has seen.
__device__ __forceinline__ void proxy_fence_global() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

} // namespace ssd::ptx
