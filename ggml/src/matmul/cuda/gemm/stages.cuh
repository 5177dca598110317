// The wgmma kernel's shared memory, and the warps that fill it. Activations and raw weights have a ring each.

#pragma once

#include "arch/ptx/cluster.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/stage_ring.cuh"
#include "matmul/cuda/gemm/operands.cuh"
#include "matmul/cuda/gemm/schedule.cuh"
#include "weights/staged.cuh"

namespace ssd::matmul::gemm {

constexpr int CONSUMERS = CONSUMER_WARPS * WARP, WEIGHT_FETCHERS = 3 * WARP;
constexpr int SHARED_BYTES = 227 * 1024, BARRIER_BYTES = 256;

template <class Format> struct WeightStage {
    static constexpr int ROW_UNITS = StagedRow<Format>::UNITS;

    // A gap after each thread's two rows spreads a warp's loads over the banks. The second gap does so for a hand-over.
    SSD_ANYWHERE static constexpr int place(unsigned row) { return (row * ROW_UNITS + row / 2 + row / 32 * 2) * 16; }
};

template <class Format, int TOKENS> struct Stages {
    using Staged = WeightStage<Format>;
    static constexpr int ACTIVATION_BYTES = TOKENS * LINE_BYTES, N_ACTIVATION_STAGE = TOKENS == WIDE_TOKENS ? 5 : 8;
    static constexpr int WEIGHTS_OFFSET = N_ACTIVATION_STAGE * ACTIVATION_BYTES,
                         WEIGHT_BYTES = Staged::place(BLOCK_ROWS);
    static constexpr int N_WEIGHT_STAGE = lesser((SHARED_BYTES - BARRIER_BYTES - WEIGHTS_OFFSET) / WEIGHT_BYTES, 6);
    static constexpr int BARRIERS_OFFSET = WEIGHTS_OFFSET + N_WEIGHT_STAGE * WEIGHT_BYTES;
    static constexpr int BYTES = BARRIERS_OFFSET + BARRIER_BYTES;
    static constexpr int NUMBER_OFFSET = BYTES - 4; // the cluster's, after the weights' barriers

    StageRing<ACTIVATION_BYTES> activations;
    StageRing<WEIGHT_BYTES> weights;

    SSD_DEVICE explicit Stages(char * shared)
        : activations(shared, N_ACTIVATION_STAGE, shared + BARRIERS_OFFSET),
          weights(shared + WEIGHTS_OFFSET, N_WEIGHT_STAGE, shared + BARRIERS_OFFSET + BARRIER_BYTES / 2) {}

    SSD_DEVICE void init() const {
        activations.init(1, CLUSTER * CONSUMER_WARPS);
        weights.init(WEIGHT_FETCHERS, CONSUMERS);
    }

    // For one thread. Each block of a cluster fetches half of the tokens, for both.
    SSD_DEVICE void fetch_activations(const Slab & slab, const Schedule & schedule) {
        constexpr int OWN_BYTES = ACTIVATION_BYTES / CLUSTER, HALF_STEP_BYTES = TILE_TOKENS * LINE_BYTES;
        const char * const tiles = slab.taken.tiles ? slab.taken.tiles : slab.activations;
        schedule.for_each_run([&](const Run & run) {
            const int token = schedule.first_token(run.tile) + Schedule::rank() * TOKENS / CLUSTER;
            const char * const first = tiles + tiled_offset(token, 0, 0, schedule.n_step);
            for (int half = 2 * run.begin; half < 2 * run.end; ++half, activations.advance()) {
                activations.await_empty();
                ptx::arrive_and_expect(activations.full(), ACTIVATION_BYTES);
                ptx::copy_bulk_to_cluster(ptx::shared_address(activations.stage()) + Schedule::rank() * OWN_BYTES,
                                          first + half * HALF_STEP_BYTES, OWN_BYTES, activations.full());
            }
        });
    }

    SSD_DEVICE void fetch_weights(const Slab & slab, const Schedule & schedule, int thread) {
        constexpr int ROWS_AT_ONCE = WEIGHT_FETCHERS / Staged::ROW_UNITS;
        const Weights & w = slab.weights;
        const char * const end = w.data + w.n_row * w.row_bytes;
        const int own_row = thread / Staged::ROW_UNITS, unit = thread % Staged::ROW_UNITS;
        const typename StagedRow<Format>::Unit source(unit);

        schedule.for_each_run([&](const Run & run) {
            const char * const first = w.data + (schedule.first_row(run.tile) + own_row) * w.row_bytes;
            for (int step = run.begin; step < run.end; ++step, weights.advance()) {
                weights.await_empty();
                const uint32_t to = ptx::shared_address(weights.stage()) + unit * 16;
                const char * from = first + source.offset(step);
#pragma unroll 4
                for (int row = own_row < ROWS_AT_ONCE ? own_row : BLOCK_ROWS; row < BLOCK_ROWS; row += ROWS_AT_ONCE) {
                    const char * aligned = reinterpret_cast<const char *>(uintptr_t(from) & ~uintptr_t(15));
                    ptx::copy_async_ahead<256>(to + Staged::place(row), aligned, aligned < end);
                    from += ROWS_AT_ONCE * w.row_bytes;
                }
                ptx::arrive_after_copies(weights.full());
            }
        });
        ptx::copy_commit();
        ptx::copy_wait<0>();
    }
};

} // namespace ssd::matmul::gemm
