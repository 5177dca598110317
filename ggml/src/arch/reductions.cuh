// Sums and maxima over a warp or a block, in a fixed order.

#pragma once

#include "arch/tiles.cuh"

namespace ssd::cuda {

// Over each LANES consecutive lanes.
template <int LANES> SSD_DEVICE float lanes_sum(float v) {
    SSD_UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        v += __shfl_xor_sync(ALL_LANES, v, distance);
    }
    return v;
}

template <int LANES> SSD_DEVICE float lanes_max(float v) {
    SSD_UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        v = fmaxf(v, __shfl_xor_sync(ALL_LANES, v, distance));
    }
    return v;
}

SSD_DEVICE float warp_sum(float v) { return lanes_sum<WARP>(v); }
SSD_DEVICE float warp_max(float v) { return lanes_max<WARP>(v); }

// Of a thread's own values.
template <int N> SSD_DEVICE float largest_magnitude(const Quad (&values)[N]) {
    float largest = 0;
    SSD_UNROLL
    for (int i = 0; i < 4 * N; ++i) {
        largest = fmaxf(largest, fabsf(values[i / 4][i % 4]));
    }
    return largest;
}

// A kernel may call it once for each `over_warp`, for which zero must change nothing.
template <float (*over_warp)(float)> SSD_DEVICE float over_block(float v) {
    __shared__ float of_warp[WARP];
    v = over_warp(v);
    if (lane() == 0) {
        of_warp[threadIdx.x / WARP] = v;
    }
    __syncthreads();
    return over_warp(lane() < blockDim.x / WARP ? of_warp[lane()] : 0);
}

} // namespace ssd::cuda
