// The persistent kernel that scores pages. Each warp holds 32 rows of Q in registers, and takes each page's maxima
// there.

#pragma once

#include "ops/indexer/cuda/tasks.cuh"
#include "runtime/cuda/launching.h"

#include <cfloat>

namespace ssd::cuda::indexer {

constexpr int WARP_ROWS = TILE_ROWS / ring::WARPS, ROW_TILES = WARP_ROWS / TILE;
constexpr int KEY_TILES = 2; // that are multiplied at once

// The four lanes of a row group share rows 0 to 3 of these, and each writes the scores of one.
SSD_DEVICE int shared_row(int i) { return threadIdx.x / WARP * WARP_ROWS + 8 * i + lane_row(); }

// The largest score(i, key, product) over the page, for the row that this lane writes.
template <int TYPE, int UNROLL, class Score>
SSD_DEVICE float page_maximum(Slot<TYPE> page, const uint32_t (&q)[ROW_TILES][Slot<TYPE>::STEPS][4], Score score) {
    float best[2 * ROW_TILES] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll UNROLL
    for (int first = 0; first < PAGE_KEYS; first += KEY_TILES * TILE) {
        Tile dots[KEY_TILES][ROW_TILES] = {};
        SSD_UNROLL
        for (int i = 0; i < Slot<TYPE>::STEPS * KEY_TILES; ++i) {
            page.add_dots(dots[i % KEY_TILES], q, first + i % KEY_TILES * TILE, i / KEY_TILES);
        }
        SSD_UNROLL
        for (int n = 0; n < 2 * ROW_TILES * 4 * KEY_TILES; ++n) {
            const int i = n % 4, j = n / 4 % 4, t = n / 16;
            best[i] = fmaxf(best[i], score(i, first + t * TILE + tile_column(j), dots[t][i / 2](i % 2, j)));
        }
    }
    float own = 0;
    SSD_UNROLL
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
        const float of_row = row_max(best[i]);
        own = lane() % 4 == i ? of_row : own;
    }
    return own;
}

// For a page where the mask is neither all zero nor all -inf.
template <int TYPE>
SSD_DEVICE float masked_maximum(const Scoring & s, const Task & task, int page, Slot<TYPE> keys,
                                const uint32_t (&q)[ROW_TILES][Slot<TYPE>::STEPS][4]) {
    const float * mask[2 * ROW_TILES];
    float unit[2 * ROW_TILES];
    SSD_UNROLL
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
        const int row = task.first_token * s.n_head + lesser(shared_row(i), task.n_row - 1);
        mask[i] = s.mask + row / s.n_head * s.mask_pitch + page * PAGE_KEYS;
        unit[i] = s.q_units[row];
    }
    return page_maximum<TYPE, 1>(keys, q, [&](int i, int key, float dot) { return fmaf(dot, unit[i], mask[i][key]); });
}

template <int TYPE, bool MASKED> SSD_DEVICE void score_tasks(const Scoring & s) {
    const int first_row = warp() * WARP_ROWS, own_row = shared_row(lane() % 4);
    Task task(s, blockIdx.x);
    Ring<TYPE, TaskLoader<TYPE>> ring(s.n_slot, TaskLoader<TYPE>(s, task));
    uint32_t q[ROW_TILES][Slot<TYPE>::STEPS][4] = {};
    for (; task.n_page > 0; task = task.next(s)) {
#pragma unroll 1
        for (int part = 0; part < Q_SLOTS; ++part) {
            const Slot<TYPE> queries = ring.next();
            if (part == first_row / ring::SLOT_ROWS) {
                SSD_UNROLL
                for (int i = 0; i < ROW_TILES * Slot<TYPE>::STEPS; ++i) {
                    queries.load(q[i % ROW_TILES][i / ROW_TILES], first_row % ring::SLOT_ROWS + i % ROW_TILES * TILE,
                                 i / ROW_TILES);
                }
            }
        }

        const bool has_row = own_row < task.n_row;
        const int64_t token = task.first_token + own_row / s.n_head;
        const int local_page = has_row ? (task.first_position + own_row / s.n_head) / PAGE_KEYS : 0;
        const float unit = MASKED && has_row ? s.q_units[task.first_token * s.n_head + own_row] : 1;
        float * scores = s.scores + own_row % s.n_head * s.head_stride + token * s.token_stride;
        for (int page = task.first_page; page < task.first_page + task.n_page; ++page) {
            const MaskKind kind = page >= local_page ? ALL_HIDDEN
                                  : MASKED           ? s.mask_kinds[token * s.table_pitch + page]
                                                     : ALL_ZERO;
            const Slot<TYPE> keys = ring.next();
            float best = -INFINITY;
            if (MASKED && __any_sync(ALL_LANES, kind == MIXED)) {
                best = masked_maximum(s, task, page, keys, q);
            } else if (__any_sync(ALL_LANES, kind == ALL_ZERO)) {
                best = unit * page_maximum<TYPE, TYPE == GGML_SSD_F16 ? 2 : 1>(keys, q,
                                                                               [](int, int, float dot) { return dot; });
            }
            if (page < local_page) {
                scores[page] = kind == ALL_HIDDEN ? -FLT_MAX : fmaxf(best, -FLT_MAX); // as the host's pooling has it
            }
        }
    }
}

template <int TYPE, bool MASKED>
__global__ void __launch_bounds__(RING_THREADS, 1) score_kernel([[maybe_unused]] const __grid_constant__ Scoring s) {
    if constexpr (HAS_MMA<TYPE>) {
        ptx::await_previous_launch();
        score_tasks<TYPE, MASKED>(s);
    }
}

inline Grid scoring_grid(const Plan & plan, cudaStream_t stream) {
    return {dim3(plan.n_block), RING_THREADS, plan.ring.shared_bytes, stream, plan.ring.dependent_launch};
}

} // namespace ssd::cuda::indexer
