// Split-KV decode attention. A block takes a tile of packed rows and one split of their keys. Its warps form teams:
// each team has all the rows, and its own part of every 128 keys. So K and V are read once for the whole tile.

#include "ops/attention/decode/cuda/caches.cuh"
#include "ops/attention/decode/cuda/rows.cuh"
#include "ops/attention/decode/kernels.h"
#include "runtime/cuda/chained.h"

namespace ssd::cuda {
namespace attention {
namespace {

static_assert(ring::WARPS * TILE * SOFTMAX_FLOATS * 4 <= SLOTS * Slot<GGML_SSD_F16>::BYTES);

// Merges the teams' states of each row, and writes the output or the split's state.
template <int TEAM_WARPS> SSD_DEVICE void merge_teams(const Job & p, const Work & work, const float * of_teams) {
    constexpr int TEAMS = ring::WARPS / TEAM_WARPS;
#pragma unroll 2
    for (int row = warp(); row < work.n_row; row += ring::WARPS) {
        SoftmaxState state;
        state.merge<TEAMS>(of_teams + row * SOFTMAX_FLOATS, TEAMS, TEAM_WARPS * TILE);
        const int query = work.query(p, row), head = work.head(p, row);
        if (p.plan.n_split == 1) {
            state.finish(p, work.seq, query, head);
        } else {
            const int64_t output_row = (work.seq * p.n_query + query) * p.n_head + head;
            state.store(p.of_splits + (output_row * p.plan.n_split + work.split) * SOFTMAX_FLOATS);
        }
    }
}

template <int TYPE, int TEAM_WARPS, class Cache> SSD_DEVICE void attend_tile(const Job & p, Cache cache) {
    using KeyRing = Ring<TYPE, KeyLoader<TYPE, Cache>>;
    constexpr int ROWS_A_WARP = TEAM_WARPS * TILE / ring::WARPS;
    const int own = warp();
    Notes & notes = *reinterpret_cast<Notes *>(KeyRing::memory(SLOTS));
    Work work(p);
    if (p.plan.ring.dependent_launch) {
        prefetch_keys(p, work);
    }
    ptx::await_previous_launch();
    ptx::release_next_launch();
    if (p.lengths) {
        work.find_keys(p);
    }

    // Q is asked for before the keys, as it would wait behind them, and is used after.
    Quad q[ROWS_A_WARP];
    const auto load_q = [&](ggml_ssd_type type) {
        SSD_UNROLL
        for (int i = 0; i < ROWS_A_WARP; ++i) {
            const int row = lesser(own + i * ring::WARPS, work.n_row - 1);
            q[i] = load_values({p.q.data, 0, 0, type},
                               offset_of(p.q, work.seq, work.query(p, row), work.head(p, row)) + 4 * lane());
        }
    };
    p.q.type == GGML_SSD_F32   ? load_q(GGML_SSD_F32)
    : p.q.type == GGML_SSD_F16 ? load_q(GGML_SSD_F16)
                               : load_q(GGML_SSD_BF16);
    KeyRing ring(SLOTS, KeyLoader<TYPE, Cache>(p, work, notes, cache));
    SSD_UNROLL
    for (int i = 0; i < ROWS_A_WARP; ++i) {
        const int row = own + i * ring::WARPS;
        const RoundedRow<TYPE> rounded(q[i]);
        reinterpret_cast<uint2 *>(KeyRing::memory(SLOTS - 1) + Slot<TYPE>::offset(row, lane() / 2))[lane() % 2] =
            rounded.words;
        if (lane() == 0) {
            notes.q_unit[row] = rounded.unit;
        }
    }
    __syncthreads();

    const int first_row = own % TEAM_WARPS * TILE, first_group = own / TEAM_WARPS * TEAM_WARPS;
    Rows<TYPE, TEAM_WARPS> rows(p, work, notes, KeyRing::slot(SLOTS - 1), first_row);
    constexpr bool OWN_ROWS = TEAM_WARPS == 1;
    if (OWN_ROWS) {
        __syncthreads(); // Q's slot is about to be filled
    }
    for (int tile = 0; work.has_tile(tile); ++tile) {
        const Slot<TYPE> keys = ring.template next<OWN_ROWS>([&](char * slot) { cache.expand(slot, false); });
        const KeyBits * bits = notes.keys[tile % Notes::TILES] + first_group;
        const bool has_work = __any_sync(ALL_LANES, first_row < work.n_row && bits[lane() % TEAM_WARPS].is_loaded);
        if (has_work) {
            rows.weigh(keys, first_group * TILE, work.first_key(tile) + first_group * TILE, bits);
        }
        const Slot<TYPE> values = ring.template next<OWN_ROWS>([&](char * slot) { cache.expand(slot, true); });
        if (has_work) {
            rows.add_values(values, first_group * TILE);
        }
    }

    __syncthreads();
    float * of_teams = reinterpret_cast<float *>(dynamic_shared());
    rows.store(of_teams + own * TILE * SOFTMAX_FLOATS);
    __syncthreads();
    merge_teams<TEAM_WARPS>(p, work, of_teams);
}

template <int TYPE, int TEAM_WARPS, class Cache>
__global__ void __launch_bounds__(RING_THREADS, 1)
    attend_kernel([[maybe_unused]] const __grid_constant__ Job p, [[maybe_unused]] const Cache cache) {
    if constexpr (HAS_MMA<TYPE>) {
        attend_tile<TYPE, TEAM_WARPS>(p, cache);
    }
}

// A block for each output row.
__global__ void __launch_bounds__(MAX_COMBINE_WARPS * WARP, 1) combine_kernel(const __grid_constant__ Job p) {
    float * const of_warps = reinterpret_cast<float *>(dynamic_shared());
    const int own = warp(), n_warp = blockDim.x / WARP, row = blockIdx.x, n_split = p.plan.n_split;
    ptx::release_next_launch();
    ptx::await_previous_launch();

    SoftmaxState state;
    for (int first = own * COMBINE_BATCH; first < n_split; first += n_warp * COMBINE_BATCH) {
        state.merge<COMBINE_BATCH>(p.of_splits + (int64_t(row) * n_split + first) * SOFTMAX_FLOATS, n_split - first);
    }
    state.store(of_warps + own * SOFTMAX_FLOATS);
    __syncthreads();
    if (own == 0) {
        state.merge<MAX_COMBINE_WARPS - 1>(of_warps + SOFTMAX_FLOATS, n_warp - 1);
        state.finish(p, row / p.n_head / p.n_query, row / p.n_head % p.n_query, row % p.n_head);
    }
}

template <int TYPE, class Cache> auto kernel_for(int tile_rows) {
    return tile_rows == TILE       ? attend_kernel<TYPE, 1, Cache>
           : tile_rows == 2 * TILE ? attend_kernel<TYPE, 2, Cache>
           : tile_rows == 4 * TILE ? attend_kernel<TYPE, 4, Cache>
                                   : attend_kernel<TYPE, 8, Cache>;
}

template <int TYPE, class Cache> void launch(const Job & p, Cache cache, void * stream) {
    const Plan & plan = p.plan;
    const Link link{plan.ring.dependent_launch, 0, 0};
    chained(link, plan.n_unit * plan.n_split, RING_THREADS, plan.ring.shared_bytes, stream)
        .run(kernel_for<TYPE, Cache>(plan.tile_rows), p, cache);
    if (plan.n_split > 1) {
        const int n_warp = lesser(ceil_div(plan.n_split, COMBINE_BATCH), MAX_COMBINE_WARPS);
        chained(link, p.output_rows(), n_warp * WARP, plan.combine_bytes, stream).run(combine_kernel, p);
    }
}

} // namespace
} // namespace attention

void attend(const AttentionProblem & problem, const ssd::attention::Plan & plan, void * scratch, int ordinal,
            void * stream, std::optional<CacheTypes> quantized) {
    using namespace attention;
    const OnDevice device(ordinal);
    const Job job(problem, plan, scratch);
    quantized                        ? launch<GGML_SSD_F16>(job, QuantizedCache{*quantized}, stream)
    : problem.k.type == GGML_SSD_F16 ? launch<GGML_SSD_F16>(job, PlainCache{}, stream)
                                     : launch<GGML_SSD_BF16>(job, PlainCache{}, stream);
}

} // namespace ssd::cuda
