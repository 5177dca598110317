#pragma once

#include "arch/ptx/copy.cuh"

namespace ssd::ptx {

void stream_tile(uint32_t to, const void * map, int column, int row, uint32_t barrier, uint64_t policy);

constexpr auto draw_number = atomicInc;

inline void count_up(unsigned * counter) { ++*counter; }

// Blocks run one after another, so what the warp has not counted yet never will be.
inline void await_count(const unsigned * counter, unsigned count) {
    __syncwarp();
    emulator::expect(*counter >= count, "a block waits for one that has not started");
}

inline void proxy_fence_global() {}

} // namespace ssd::ptx
