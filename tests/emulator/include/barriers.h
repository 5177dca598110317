// A block's barriers in shared memory, and its named ones.

#pragma once

#include "emulator.h"

#include <cstdint>
#include <functional>

namespace emulator {

// What stands for a barrier of another block of the cluster, below.
inline uint32_t in_block(uint32_t barrier, int rank) { return barrier | (rank ^ own_rank()) << 24; }

void init_barrier(uint32_t barrier, int n_arrival);
void arrive(uint32_t barrier, int expected_bytes);
void expect_bytes(uint32_t barrier, int bytes);
void await_phase(uint32_t barrier, int parity);

// A copy by TMA. It is made as late as can be: once a thread waits for its barrier.
void start_transfer(uint32_t barrier, int bytes, std::function<void()> copy);

void arrive_at_named(int name, int n_thread, bool waits);

// Before and after a block.
void forget_barriers();
void expect_barriers_at_rest();

} // namespace emulator
