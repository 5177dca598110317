// What the warps of a recurrence's block share: its part of the problem, and the ring of stages.

#pragma once

#include "arch/ptx/wgmma.cuh"
#include "arch/stage_ring.cuh"
#include "ops/delta_net/chunked/cuda/job.h"

namespace ssd::delta_net::chunked {

using namespace cuda;

static_assert(2 * MOST_STAGES * sizeof(uint64_t) <= BARRIER_BYTES);

// What v is in a stage.
enum class Values { F32, BF16, CONVOLVED };

// The block's share of the work.
struct Share {
    SSD_DEVICE Share(const Job & job, int n_warp)
        : n_part(HEAD_WARPS / n_warp), head(blockIdx.x / n_part % job.n_head), seq(blockIdx.x / n_part / job.n_head),
          channel(blockIdx.x % n_part * n_warp * WARP_CHANNELS) {}

    int n_part, head, seq, channel;
};

SSD_DEVICE StageRing<STAGE_BYTES> ring_of(const Plan & plan) {
    return {ptx::swizzled_shared() + BARRIER_BYTES, plan.n_stage, ptx::swizzled_shared()};
}

} // namespace ssd::delta_net::chunked
