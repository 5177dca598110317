// Barriers in shared memory (Ampere and later), and programmatic dependent launch (Hopper and later).

#pragma once

#include <cstdint>

namespace ssd::ptx {

__device__ __forceinline__ uint32_t shared_address(const void * pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void barrier_init(uint32_t barrier, int n_arrival) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(n_arrival) : "memory");
}

__device__ __forceinline__ void barrier_arrive(uint32_t barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

// With no branch.
__device__ __forceinline__ void barrier_arrive(uint32_t barrier, bool wanted) {
    asm volatile("{ .reg .pred wanted; .reg .b64 state; setp.ne.b32 wanted, %1, 0; @wanted mbarrier.arrive.shared.b64 "
                 "state, [%0]; }" ::"r"(barrier),
                 "r"(int(wanted))
                 : "memory");
}

// The phase is not complete until TMA has brought these bytes too (Hopper and later).
__device__ __forceinline__ void arrive_and_expect([[maybe_unused]] uint32_t barrier, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
#endif
}

// Returns once the phase of this parity is complete. On a new barrier, that is true of parity 1.
__device__ __forceinline__ void barrier_wait(uint32_t barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define SSD_WAIT "try_wait"
#else
#define SSD_WAIT "test_wait"
#endif
    asm volatile("{ .reg .pred done;\n"
                 "AGAIN: mbarrier." SSD_WAIT ".parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra AGAIN; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#undef SSD_WAIT
}

// The block's named barriers, of which 0 is __syncthreads()'s. `n_thread` counts those that wait and those that arrive.
__device__ __forceinline__ void named_wait(int name, int n_thread) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(n_thread) : "memory");
}

__device__ __forceinline__ void named_arrive(int name, int n_thread) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(n_thread) : "memory");
}

// A flag in global memory. Whoever sees the value stored also sees what its warp wrote before.
__device__ __forceinline__ void store_release(int * flag, int value, bool wanted) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.release.gpu.global.b32 [%0], %1; }" ::"l"(flag),
        "r"(value), "r"(int(wanted))
        : "memory");
}

__device__ __forceinline__ int load_acquire(const int * flag) {
    int value;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

// Four words that one block writes while another may read them. Nothing else is ordered by that. The address may be one
// of shared memory.
__device__ __forceinline__ void store_relaxed(void * to, const uint4 & v, bool wanted) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.relaxed.gpu.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
            to),
        "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int(wanted))
        : "memory");
}

// Of global memory. It gives anything, unless it is wanted.
__device__ __forceinline__ uint4 load_relaxed(const void * from, bool wanted) {
    uint4 v;
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(from), "r"(int(wanted))
        : "memory");
    return v;
}

// Counts from 0 to `last`, and then from 0 again. Whoever draws a number sees what the warps that drew before it wrote.
__device__ __forceinline__ unsigned draw_ticket(unsigned * counter, unsigned last) {
    unsigned number;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(number) : "l"(counter), "r"(last) : "memory");
    return number;
}

// Returns once every lane's flag is set.
__device__ __forceinline__ void await_nonzero(const int * flag) {
    asm volatile(
        "{ .reg .b32 value; .reg .pred zero;\n"
        "AGAIN: ld.acquire.gpu.global.b32 value, [%0];\n"
        "setp.eq.b32 zero, value, 0; vote.sync.any.pred zero, zero, 0xffffffff; @zero bra.uni AGAIN; }" ::"l"(flag)
        : "memory");
}

// For about this many of the SM's cycles.
__device__ __forceinline__ void pause(int cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {
        __nanosleep(100);
    }
}

// Lets the next launch start while this one runs.
__device__ __forceinline__ void release_next_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the launch before this one has ended and its writes can be read.
__device__ __forceinline__ void await_previous_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

} // namespace ssd::ptx
