// A prefix sum over a warp.

#pragma once

#include "arch/tiles.cuh"

namespace ssd::cuda {

// The sum of the values of the lanes up to this one.
SSD_DEVICE int running_sum(int own) {
    SSD_UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, own, distance);
        own += lane() >= distance ? earlier : 0;
    }
    return own;
}

} // namespace ssd::cuda
