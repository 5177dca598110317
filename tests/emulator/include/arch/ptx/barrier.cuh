#pragma once

#include "barriers.h"
#include "cuda_runtime.h"

namespace ssd::ptx {

using emulator::shared_address;

constexpr auto barrier_init = emulator::init_barrier;
constexpr auto barrier_wait = emulator::await_phase;
constexpr auto arrive_and_expect = emulator::arrive;

inline void barrier_arrive(uint32_t barrier, bool wanted = true) {
    if (wanted) {
        emulator::arrive(barrier, 0);
    }
}

inline void named_wait(int name, int n_thread) { emulator::arrive_at_named(name, n_thread, true); }
inline void named_arrive(int name, int n_thread) { emulator::arrive_at_named(name, n_thread, false); }

inline void store_release(int * flag, int value, bool wanted) { *flag = wanted ? value : *flag; }

inline void store_relaxed(void * to, const uint4 & v, bool wanted) {
    if (wanted) {
        *static_cast<uint4 *>(to) = v;
    }
}

inline uint4 load_relaxed(const void * from, bool wanted) {
    return wanted ? *static_cast<const uint4 *>(from) : uint4{~0u, ~0u, ~0u, ~0u};
}

constexpr auto draw_ticket = atomicInc;

// Clusters run one after another, so a flag that is not set yet never will be.
inline void await_nonzero(const int * flag) {
    emulator::expect(__all_sync(~0u, *flag), "a block waits for one that has not started");
}

// Emulated launches never overlap.
inline void pause(int) {}
inline void release_next_launch() {}
inline void await_previous_launch() {}

} // namespace ssd::ptx
