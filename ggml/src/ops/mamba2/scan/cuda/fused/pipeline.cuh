// The shared memory of the fused path's main kernel, and the ring of stages that its helper warps fill.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "ops/mamba2/scan/cuda/decay.cuh"
#include "ops/mamba2/scan/cuda/fused/launch.cuh"

namespace ssd::cuda::fused {

constexpr int HELPER_THREADS = HELPER_WARPS * WARP;

struct alignas(128) Control {
    uint64_t decayed[MAX_STAGES];
    uint64_t full[MAX_STAGES];
    uint64_t empty[MAX_STAGES];
    // Only the warp-specialised form uses the rest.
    uint64_t fetched[MAX_STAGES]; // B and C, which the stage is full without
    uint64_t given[EXCHANGE_SLOTS], taken[EXCHANGE_SLOTS];
};

template <int D_STATE, int TERMS> struct alignas(128) Stage {
    static constexpr Layout LAYOUT{D_STATE, TERMS};
    static constexpr int MATRIX_BYTES = LAYOUT.matrix_bytes(), MASKED_BYTES = LAYOUT.masked_bytes();

    char B[TERMS * MATRIX_BYTES]; // tiles by token, then by state
    char C[TERMS * MATRIX_BYTES]; // tiles by state, then by token
    char masked[TERMS * MASKED_BYTES];
    TokenFactors<CHUNK> factors;
    LogDecays<CHUNK> log_decays;
};

// What a block works on: chunks [begin, end) of one sequence, for some channels of one head.
struct Work {
    Sequence seq;
    int begin, end;
    int first_output; // before this chunk the block only carries the state
    int head;
    int first_channel;

    // Where compute warp `warp` starts in a row of x, and in a state.
    SSD_DEVICE int column(const ScanProblem & p, int warp) const { return head * p.head_dim + channel(warp); }
    SSD_DEVICE int channel(int warp) const { return first_channel + warp * TILE; }
};

// A warp's place in the ring. A stage goes from empty to decayed to full. Marking it full or empty moves the warp on.
template <int D_STATE, int TERMS> class Pipeline {
  public:
    using Contents = Stage<D_STATE, TERMS>;
    static_assert(sizeof(Contents) == Contents::LAYOUT.stage_bytes() && sizeof(Control) == Layout::control_bytes());

    SSD_DEVICE Pipeline(char * shared, int n_stage) : shared(shared), n_stage(n_stage) {}

    SSD_DEVICE void init(int n_consumer) const {
        for (int i = 0; i < n_stage; ++i) {
            ptx::barrier_init(ptx::shared_address(&control().decayed[i]), WARP);
            ptx::barrier_init(ptx::shared_address(&control().full[i]), HELPER_THREADS);
            ptx::barrier_init(ptx::shared_address(&control().empty[i]), n_consumer);
            ptx::barrier_init(ptx::shared_address(&control().fetched[i]), 1);
        }
        for (int i = 0; i < EXCHANGE_SLOTS; ++i) {
            ptx::barrier_init(ptx::shared_address(&control().given[i]), n_consumer);
            ptx::barrier_init(ptx::shared_address(&control().taken[i]), n_consumer);
        }
    }

    SSD_DEVICE Control & control() const { return *reinterpret_cast<Control *>(shared); }
    SSD_DEVICE Contents & stage() const { return stages()[index]; }
    SSD_DEVICE char * after_stages() const { return shared + Layout{D_STATE, TERMS}.channels_offset(n_stage); }
    SSD_DEVICE uint32_t full_barrier() const { return ptx::shared_address(&control().full[index]); }
    SSD_DEVICE uint32_t fetched_barrier() const { return ptx::shared_address(&control().fetched[index]); }

    SSD_DEVICE void await_empty() const { ptx::barrier_wait(empty_barrier(), parity ^ 1); }
    SSD_DEVICE void await_decayed() const { ptx::barrier_wait(decayed_barrier(), parity); }
    SSD_DEVICE void await_full() const { ptx::barrier_wait(full_barrier(), parity); }
    SSD_DEVICE void await_fetched() const { ptx::barrier_wait(fetched_barrier(), parity); }
    SSD_DEVICE void mark_decayed() const { ptx::barrier_arrive(decayed_barrier()); }
    SSD_DEVICE void mark_full() { leave(full_barrier()); }

    // TMA is the next to write B and C, and an arrival alone does not order this warp's ldmatrix before that.
    SSD_DEVICE void mark_empty() {
        ptx::proxy_fence_shared();
        leave(empty_barrier());
    }

    SSD_DEVICE void move_on() {
        if (++index == n_stage) {
            index = 0;
            parity ^= 1;
        }
    }

  private:
    SSD_DEVICE Contents * stages() const { return reinterpret_cast<Contents *>(shared + sizeof(Control)); }
    SSD_DEVICE uint32_t decayed_barrier() const { return ptx::shared_address(&control().decayed[index]); }
    SSD_DEVICE uint32_t empty_barrier() const { return ptx::shared_address(&control().empty[index]); }

    SSD_DEVICE void leave(uint32_t barrier) {
        ptx::barrier_arrive(barrier);
        move_on();
    }

    char * shared;
    int n_stage;
    int index = 0;
    int parity = 0;
};

} // namespace ssd::cuda::fused
