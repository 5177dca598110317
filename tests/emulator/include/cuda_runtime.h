// The parts of CUDA's language and runtime that the emulated kernels use.

#pragma once

#include "emulator.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#define __CUDA_ARCH__ 900
#define CUDART_VERSION 13000
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ thread_local // all fibres share one thread

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

namespace emulator {

template <class To, class From> To bits_as(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> struct Shuffle {
    T given;
    int source;
    T taken;

    static void step(Shuffle * const * lanes) {
        for (int lane = 0; lane < LANES; ++lane) {
            lanes[lane]->taken = lanes[lanes[lane]->source % LANES]->given;
        }
    }
};

inline void vote(unsigned * const * lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < LANES; ++lane) {
        votes |= *lanes[lane] << lane;
    }
    for (int lane = 0; lane < LANES; ++lane) {
        *lanes[lane] = votes;
    }
}

} // namespace emulator

inline unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits_as<float>(x); }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fmaf_ru(float x, float y, float z) {
    const long double exact = static_cast<long double>(x) * y + z;
    return float(exact) < exact ? std::nextafter(float(exact), INFINITY) : float(exact);
}
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline void sincospif(float x, float * sine, float * cosine) {
    *sine = float(std::sin(M_PI * x));
    *cosine = float(std::cos(M_PI * x));
}
template <class T> T __ldcg(const T * from) { return *from; }
template <class T> T __ldg(const T * from) { return *from; }
template <class T> void __stcg(T * to, T value) { *to = value; }
using std::max;
inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }

inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> std::min(shift, 32u);
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return __funnelshift_rc(low, high, shift % 32);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    unsigned bytes = 0;
    for (int i = 0; i < 4; ++i) {
        bytes |= uint8_t((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * i & 7)) << 8 * i;
    }
    return bytes;
}

// Blocks run one after another.
inline void __threadfence() {}
inline int atomicAdd(int * sum, int value) { return std::exchange(*sum, *sum + value); }
inline unsigned atomicMax(unsigned * most, unsigned value) { return std::exchange(*most, max(*most, value)); }
inline unsigned atomicInc(unsigned * counter, unsigned last) {
    return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

inline void __syncthreads() { emulator::sync_block(false); }
inline int __syncthreads_or(int flag) { return emulator::sync_block(flag); }

template <class T> T __shfl_sync(unsigned, T value, int source) {
    emulator::Shuffle<T> shuffle{value, source, {}};
    emulator::meet<emulator::Shuffle<T>, emulator::Shuffle<T>::step>(shuffle);
    return shuffle.taken;
}

template <class T> T __shfl_xor_sync(unsigned lanes, T value, int bits) {
    return __shfl_sync(lanes, value, threadIdx.x ^ bits);
}

template <class T> T __shfl_up_sync(unsigned lanes, T value, unsigned distance) {
    return __shfl_sync(lanes, value, threadIdx.x - (threadIdx.x % emulator::LANES >= distance ? distance : 0));
}

inline unsigned __ballot_sync(unsigned, int flag) {
    unsigned votes = flag != 0;
    emulator::meet<unsigned, emulator::vote>(votes);
    return votes;
}

inline void __syncwarp() { __ballot_sync(~0u, 0); }
inline int __any_sync(unsigned lanes, int flag) { return __ballot_sync(lanes, flag) != 0; }
inline int __all_sync(unsigned lanes, int flag) { return !__any_sync(lanes, !flag); }

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice };
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization, cudaLaunchAttributeClusterDimension };
using cudaStream_t = struct Stream *;

struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct {
        int programmaticStreamSerializationAllowed;
        dim3 clusterDim;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute * attrs;
    unsigned numAttrs;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char * cudaGetErrorString(cudaError_t) { return "a planted fault"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int * ordinal) {
    *ordinal = 0;
    return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void * to, const void * from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
    emulator::queue([=] { std::memcpy(to, from, bytes); });
    return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t * config, Kernel kernel, const Arguments &... arguments) {
    if (emulator::is_away && emulator::strikes_once(emulator::capture ? "capture" : "launch")) {
        return cudaErrorLaunchFailure;
    }
    int cluster = 1;
    for (const cudaLaunchAttribute * each = config->attrs; each < config->attrs + config->numAttrs; ++each) {
        cluster = each->id == cudaLaunchAttributeClusterDimension ? each->val.clusterDim.x : cluster;
    }
    emulator::queue([=, c = *config] {
        emulator::launch(c.gridDim, cluster, c.blockDim.x, int(c.dynamicSmemBytes), [&] { kernel(arguments...); });
    });
    return cudaSuccess;
}
