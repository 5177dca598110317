// A thread's place in a ring of stages in shared memory, each with a barrier for full and one for empty.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/tiles.cuh"

namespace ssd::cuda {

template <int STAGE_BYTES> class StageRing {
  public:
    SSD_DEVICE StageRing(char * stages, int n_stage, char * barriers)
        : stages(stages), n_stage(n_stage), barriers(ptx::shared_address(barriers)) {}

    SSD_DEVICE void init(int n_filler, int n_reader) const {
        for (int i = 0; i < n_stage; ++i) {
            ptx::barrier_init(barriers + i * 16, n_filler);
            ptx::barrier_init(barriers + i * 16 + 8, n_reader);
        }
    }

    SSD_DEVICE int number() const { return index; }
    SSD_DEVICE char * stage() const { return stages + index * STAGE_BYTES; }
    SSD_DEVICE uint32_t address() const { return ptx::shared_address(stage()); }
    SSD_DEVICE uint32_t full() const { return barriers + index * 16; }
    SSD_DEVICE uint32_t empty() const { return full() + 8; }
    SSD_DEVICE void await_full() const { ptx::barrier_wait(full(), parity); }
    SSD_DEVICE void await_empty() const { ptx::barrier_wait(empty(), parity ^ 1); }

    SSD_DEVICE void advance() {
        if (++index == n_stage) {
            index = 0;
            parity ^= 1;
        }
    }

    // For a producer's thread. copy(address) starts its cp.async copies into the next stage.
    template <class Copy> SSD_DEVICE void fill(Copy copy) {
        await_empty();
        copy(address());
        ptx::arrive_after_copies(full());
        advance();
    }

    // For a consumer's warp, which is done with the stage. The first N_LANE lanes arrive: one, or all.
    template <int N_LANE> SSD_DEVICE void release() {
        __syncwarp();
        ptx::barrier_arrive(empty(), N_LANE == WARP || lane() == 0);
        advance();
    }

  private:
    char * stages;
    int n_stage;
    uint32_t barriers;
    int index = 0, parity = 0;
};

// A producer's thread must not end before its copies have.
SSD_DEVICE void finish_copies() {
    ptx::copy_commit();
    ptx::copy_wait<0>();
}

} // namespace ssd::cuda
