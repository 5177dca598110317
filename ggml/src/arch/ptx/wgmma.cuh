// Hopper's asynchronous matrix instructions, issued by four warps together. Only for code where HAS_WGMMA holds.

#pragma once

#include "arch/wgmma_descriptors.cuh"

#include <cstdint>

namespace ssd::ptx {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

// The block's dynamic shared memory, aligned for swizzled operands.
__device__ __forceinline__ char * swizzled_shared() {
    extern __shared__ __align__(1024) char shared[];
    return shared;
}

#define SSD_SUMS(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
#define SSD_OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD))

// d[64 x 16] = a[64 x 16] b[16 x 16], plus d if ADD.
template <bool ADD> __device__ __forceinline__ void wgmma(float (&d)[8], const uint32_t (&a)[4], uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, "
                 "{%8,%9,%10,%11}, %12, %13, 1, 1, 0;"
                 : SSD_SUMS(d)
                 : SSD_OPERANDS);
}

// The same for 64 columns.
template <bool ADD>
__device__ __forceinline__ void wgmma(float (&d0)[8], float (&d1)[8], float (&d2)[8], float (&d3)[8],
                                      const uint32_t (&a)[4], uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,"
                 "%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
                 "{%32,%33,%34,%35}, %36, %37, 1, 1, 0;"
                 : SSD_SUMS(d0), SSD_SUMS(d1), SSD_SUMS(d2), SSD_SUMS(d3)
                 : SSD_OPERANDS);
}

// The names and the operands of the first n / 2 sums.
#define SSD_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SSD_NAMES_32 SSD_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SSD_NAMES_48 SSD_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SSD_NAMES_64 SSD_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SSD_NAMES_80 SSD_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SSD_NAMES_96 SSD_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SSD_NAMES_112 SSD_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SSD_NAMES_128 SSD_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SSD_NAMES_144 SSD_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SSD_NAMES_256                                                                                                  \
    SSD_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,"  \
                  "%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,"      \
                  "%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SSD_FIRST_16 SSD_SUMS(d)
#define SSD_FIRST_32 SSD_FIRST_16, SSD_SUMS((d + 8))
#define SSD_FIRST_48 SSD_FIRST_32, SSD_SUMS((d + 16))
#define SSD_FIRST_64 SSD_FIRST_48, SSD_SUMS((d + 24))
#define SSD_FIRST_80 SSD_FIRST_64, SSD_SUMS((d + 32))
#define SSD_FIRST_96 SSD_FIRST_80, SSD_SUMS((d + 40))
#define SSD_FIRST_112 SSD_FIRST_96, SSD_SUMS((d + 48))
#define SSD_FIRST_128 SSD_FIRST_112, SSD_SUMS((d + 56))
#define SSD_FIRST_144 SSD_FIRST_128, SSD_SUMS((d + 64))
#define SSD_32_SUMS(d) SSD_SUMS((d)), SSD_SUMS((d + 8)), SSD_SUMS((d + 16)), SSD_SUMS((d + 24))
#define SSD_FIRST_256 SSD_FIRST_128, SSD_32_SUMS(d + 64), SSD_32_SUMS(d + 96)

#define SSD_LEFT "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define SSD_WGMMA(n, type, operands, ...)                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" SSD_NAMES_##n "}, " operands ";" \
                 : SSD_FIRST_##n                                                                                       \
                 : __VA_ARGS__)
#define SSD_WGMMA_ADD(n, operands)                                                                                     \
    template <bool BF16>                                                                                               \
    __device__ __forceinline__ void wgmma_add(float (&d)[n / 2], const uint32_t (&a)[4], uint64_t b) {                 \
        if constexpr (BF16) {                                                                                          \
            SSD_WGMMA(n, "bf16", operands ", 1, 1, 1, 0", SSD_LEFT, "l"(b));                                           \
        } else {                                                                                                       \
            SSD_WGMMA(n, "f16", operands ", 1, 1, 1, 0", SSD_LEFT, "l"(b));                                            \
        }                                                                                                              \
    }

// d[64 x n] += a[64 x 16] b[16 x n], with F16 or BF16 operands.
SSD_WGMMA_ADD(16, "{%8,%9,%10,%11}, %12")
SSD_WGMMA_ADD(32, "{%16,%17,%18,%19}, %20")
SSD_WGMMA_ADD(48, "{%24,%25,%26,%27}, %28")
SSD_WGMMA_ADD(64, "{%32,%33,%34,%35}, %36")
SSD_WGMMA_ADD(80, "{%40,%41,%42,%43}, %44")
SSD_WGMMA_ADD(96, "{%48,%49,%50,%51}, %52")
SSD_WGMMA_ADD(112, "{%56,%57,%58,%59}, %60")
SSD_WGMMA_ADD(128, "{%64,%65,%66,%67}, %68")
SSD_WGMMA_ADD(144, "{%72,%73,%74,%75}, %76")
SSD_WGMMA_ADD(256, "{%128,%129,%130,%131}, %132")

// d[64 x n] = a[64 x 16] b[16 x n], plus d if ADD, with both operands in shared memory. n is 64 or 128.
template <bool ADD> __device__ __forceinline__ void wgmma_shared(float (&d)[32], uint64_t a, uint64_t b) {
    SSD_WGMMA(64, "f16", "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADD)));
}

template <bool ADD> __device__ __forceinline__ void wgmma_shared(float (&d)[64], uint64_t a, uint64_t b) {
    SSD_WGMMA(128, "f16", "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADD)));
}

// d[64 x n] += a[64 x 16] b[16 x n], for a transposed descriptor.
__device__ __forceinline__ void wgmma_transposed(float (&d)[32], const uint32_t (&a)[4], uint64_t b) {
    SSD_WGMMA(64, "f16", "{%32,%33,%34,%35}, %36, 1, 1, 1, 1", SSD_LEFT, "l"(b));
}

__device__ __forceinline__ void wgmma_transposed(float (&d)[64], const uint32_t (&a)[4], uint64_t b) {
    SSD_WGMMA(128, "f16", "{%64,%65,%66,%67}, %68, 1, 1, 1, 1", SSD_LEFT, "l"(b));
}

// The first of a series, which overwrites d.
__device__ __forceinline__ void wgmma_first(float (&d)[16], const uint32_t (&a)[4], uint64_t b) {
    SSD_WGMMA(32, "f16", "{%16,%17,%18,%19}, %20, 0, 1, 1, 0", SSD_LEFT, "l"(b));
}

__device__ __forceinline__ void wgmma_first_transposed(float (&d)[64], const uint32_t (&a)[4], uint64_t b) {
    SSD_WGMMA(128, "f16", "{%64,%65,%66,%67}, %68, 0, 1, 1, 1", SSD_LEFT, "l"(b));
}

// Keeps the compiler from moving reads or writes of these registers across this point.
template <int N> __device__ __forceinline__ void pin(float (&d)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 8) {
        asm volatile("" : SSD_SUMS((d + i))::"memory");
    }
}

__device__ __forceinline__ void pin(uint32_t (&a)[4]) {
    asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

#undef SSD_32_SUMS
#undef SSD_SUMS
#undef SSD_OPERANDS
#undef SSD_LEFT

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
#else
__device__ __forceinline__ void wgmma_fence() {}
__device__ __forceinline__ void wgmma_commit() {}
#endif

template <int PENDING> __device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// These set how many registers each thread of the warpgroup has.
template <int N> __device__ __forceinline__ void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N> __device__ __forceinline__ void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

} // namespace ssd::ptx
