// How the main kernel learns that what it needs has been prepared.
//
// As a rule it waits for the preparing kernel to end. Where the plan has SMs to spare, that kernel runs on those,
// beside this one, and sets a flag for each of its items: first the pieces of a mixer's history, then the records.

#pragma once

#include "arch/ptx/copy.cuh"
#include "ops/mamba2/scan/cuda/fused/pipeline.cuh"

namespace ssd::cuda::fused {

// Returns once the history is staged, and nothing reads the original: the first results may overwrite it.
template <FusedForm FORM> SSD_DEVICE void await_history(const Launch & launch) {
    if (!allows_preparers(FORM) || launch.shape.n_preparer == 0) {
        ptx::await_previous_launch();
        return;
    }
    const int n_item = launch.n_history_item + launch.problem.n_group;
    for (int first = 0; first < n_item; first += WARP) {
        ptx::await_nonzero(launch.flags + lesser(first + lane(), n_item - 1));
    }
}

// One warp's view of its group's records.
template <FusedForm FORM> class Readiness {
  public:
    SSD_DEVICE Readiness(const Launch & launch, const Work & work) : launch(launch), work(work), known(work.begin) {
        if (!allows_preparers(FORM) || launch.shape.n_preparer == 0) {
            ptx::await_previous_launch();
            known = work.end;
        }
    }

    // The lanes look at the next 32 flags at once, so that the warp seldom has to look.
    SSD_DEVICE void await_record(int c) {
        while (allows_preparers(FORM) && __builtin_expect(known <= c && known < work.end, false)) {
            const ScanProblem & p = launch.problem;
            const int record =
                (lesser(known + lane(), work.end - 1) - work.begin) * p.n_group + work.head / p.heads_per_group();
            const unsigned unset =
                __ballot_sync(ALL_LANES, ptx::load_acquire(launch.flags + launch.n_history_item + record) == 0);
            known += __clz(__brev(unset));
            __syncwarp();
            ptx::proxy_fence_global();
        }
    }

  private:
    const Launch & launch;
    const Work & work;
    int known; // the chunks before this are ready
};

} // namespace ssd::cuda::fused
