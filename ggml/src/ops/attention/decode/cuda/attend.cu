// Split-KV decode attention. A block takes a tile of packed rows and one split of their keys. Its warps form teams:
// each team has all the rows, and its own part of every 128 keys. So K and V are read once for the whole tile.

#include "ops/attention/decode/cuda/caches.cuh"
#include "ops/attention/decode/cuda/queries.cuh"
#include "ops/attention/decode/kernels.h"
#include "ops/attention/kernels.h"
#include "runtime/cuda/chained.h"

#include <type_traits>

namespace ssd::cuda {
namespace attention {
namespace {

static_assert(ring::WARPS * TILE * SOFTMAX_FLOATS * 4 <= ring::FEW_SLOTS * Slot<GGML_SSD_F16>::BYTES);

// Merges the teams' states of each part of a row, and writes the output or the split's state.
template <class OwnRows, int TEAM_WARPS>
SSD_DEVICE void merge_teams(const Job & p, const Work & work, const float * of_teams) {
    constexpr int TEAMS = ring::WARPS / TEAM_WARPS, PARTS = OwnRows::PARTS;
#pragma unroll 2
    for (int i = warp(); i < work.n_row * PARTS; i += ring::WARPS) {
        const int row = i / PARTS, part = i % PARTS;
        SoftmaxState state;
        state.merge<TEAMS>(of_teams + OwnRows::operand_row(row, part) * SOFTMAX_FLOATS, TEAMS, TEAM_WARPS * TILE);
        if (p.plan.n_split == 1) {
            state.finish(p, Output(p, work.seq, work.query(p, row), work.head(p, row), part));
        } else {
            state.store(work.state(p, row, PARTS, part));
        }
    }
}

template <int TYPE, int DIM, int TEAM_WARPS, class Cache> SSD_DEVICE void attend_tile(const Job & p, Cache cache) {
    using OwnRows = Rows<TYPE, DIM, TEAM_WARPS>;
    using Keys = typename OwnRows::Keys;
    using KeyRing = Ring<TYPE, KeyLoader<TYPE, DIM, Cache>, part_channels(DIM)>;
    constexpr int SLOTS = count_slots(DIM), PARTS = OwnRows::PARTS;
    constexpr bool MAY_PREPARE =
        TYPE == GGML_SSD_F16 && std::is_same_v<Cache, PlainCache> && TEAM_WARPS * TILE <= WIDEST_INLINE_TILE;
    const bool prepares = MAY_PREPARE && p.plan.prepares_inline;
    const int own = warp();
    Notes & notes = *reinterpret_cast<Notes *>(KeyRing::memory(SLOTS));
    char * const q_slot = KeyRing::memory(SLOTS - 1);

    Work work(p);
    if (p.plan.ring.dependent_launch) {
        prefetch_keys<DIM>(p, work);
    }
    InlinePreparation<DIM> preparation(p, q_slot + Keys::BYTES / 2);
    if (prepares) {
        preparation.fetch_weights();
    }
    ptx::await_previous_launch();
    ptx::release_next_launch();
    if (p.lengths) {
        work.find_keys(p);
    }

    // Q is asked for before the keys, as it would wait behind them, and is used after.
    Queries<TYPE, DIM, TEAM_WARPS> queries(p, work);
    const KeyLoader<TYPE, DIM, Cache> loader(p, work, notes, cache);
    if (prepares) {
        preparation.store_new_rows(work);
    }
    KeyRing ring(SLOTS, loader);
    if (prepares) {
        queries.prepare(preparation);
    }
    queries.stage(q_slot, notes);
    __syncthreads();

    const int first_row = own % TEAM_WARPS * TILE, first_group = own / TEAM_WARPS * TEAM_WARPS;
    OwnRows rows(p, work, notes, KeyRing::slot(SLOTS - 1), first_row);
    constexpr bool OWN_ROWS = TEAM_WARPS == 1;
    if (OWN_ROWS) {
        __syncthreads(); // Q's slot is about to be filled
    }
    const auto next = [&](bool is_v) {
        return ring.template next<OWN_ROWS>([&](char * slot) { cache.expand(slot, is_v); });
    };
    for (int tile = 0; work.has_tile(tile); ++tile) {
        Keys keys = next(false);
        const KeyBits * bits = notes.keys[tile % Notes::TILES] + first_group;
        const bool has_work =
            __any_sync(ALL_LANES, first_row < work.n_row * PARTS && bits[lane() % TEAM_WARPS].is_loaded);
        typename OwnRows::Dots dots = {};
        if constexpr (PARTS > 1) {
            if (has_work) {
                rows.add_dots(dots, keys, first_group * TILE, 0);
            }
            keys = next(false);
        }
        if (has_work) {
            rows.add_dots(dots, keys, first_group * TILE, PARTS - 1);
            rows.weigh(dots, work.first_key(tile) + first_group * TILE, bits);
        }
        SSD_UNROLL
        for (int part = 0; part < PARTS; ++part) {
            const Keys values = next(true);
            if (has_work) {
                rows.add_values(values, first_group * TILE, part);
            }
        }
    }

    __syncthreads();
    float * of_teams = reinterpret_cast<float *>(dynamic_shared());
    rows.store(of_teams + own * TILE * SOFTMAX_FLOATS);
    __syncthreads();
    merge_teams<OwnRows, TEAM_WARPS>(p, work, of_teams);
}

template <int TYPE, int DIM, int TEAM_WARPS, class Cache>
__global__ void __launch_bounds__(RING_THREADS, 1)
    attend_kernel([[maybe_unused]] const __grid_constant__ Job p, [[maybe_unused]] const Cache cache) {
    if constexpr (HAS_MMA<TYPE>) {
        attend_tile<TYPE, DIM, TEAM_WARPS>(p, cache);
    }
}

// A block for each part of an output row. It starts once the attending blocks have their inputs, so it has its own.
// After resident keys, it rehearses as they do.
__global__ void __launch_bounds__(MAX_COMBINE_WARPS * WARP, 1) combine_kernel(const __grid_constant__ Job p) {
    float * const of_warps = reinterpret_cast<float *>(dynamic_shared());
    const int own = warp(), n_warp = blockDim.x / WARP, n_split = p.plan.n_split;
    const int row = blockIdx.x / count_parts(p.dim), part = blockIdx.x % count_parts(p.dim);
    ptx::release_next_launch();
    if (row >= p.output_rows()) {
        return ptx::await_previous_launch();
    }
    Output output(p, row / p.n_head / p.n_query, row / p.n_head % p.n_query, row % p.n_head, part);
    const float * const of_splits = p.of_splits + int64_t(blockIdx.x) * n_split * SOFTMAX_FLOATS;
    const bool exists = output.exists;
#pragma unroll 1
    for (int is_real = !p.plan.is_resident; is_real < 2; ++is_real) {
        if (is_real) {
            ptx::await_previous_launch();
        }
        output.exists = exists && is_real;
        SoftmaxState state;
        for (int first = own * COMBINE_BATCH; first < n_split; first += n_warp * COMBINE_BATCH) {
            state.merge<COMBINE_BATCH>(of_splits + first * SOFTMAX_FLOATS, is_real ? n_split - first : 0);
        }
        if (n_warp > 1) {
            __syncthreads();
            state.store(of_warps + own * SOFTMAX_FLOATS);
            __syncthreads();
            state.merge<MAX_COMBINE_WARPS - 1>(of_warps + SOFTMAX_FLOATS, own == 0 ? n_warp - 1 : 0);
        }
        if (own == 0) {
            state.finish(p, output);
        }
    }
}

template <int TYPE, int DIM, class Cache> void launch(const Job & p, Cache cache, void * stream) {
    const Plan & plan = p.plan;
    const auto kernel = plan.operand_rows == TILE       ? attend_kernel<TYPE, DIM, 1, Cache>
                        : plan.operand_rows == 2 * TILE ? attend_kernel<TYPE, DIM, 2, Cache>
                        : plan.operand_rows == 4 * TILE ? attend_kernel<TYPE, DIM, 4, Cache>
                                                        : attend_kernel<TYPE, DIM, widest_tile(DIM) / TILE, Cache>;
    chained(plan.attending, plan.n_unit * plan.n_split, RING_THREADS, plan.ring.shared_bytes, stream)
        .run(kernel, p, cache);
}

void combine(const Job & p, void * stream) {
    const int n_warp = lesser(ceil_div(p.plan.n_split, COMBINE_BATCH), MAX_COMBINE_WARPS);
    chained(p.plan.combining, p.output_rows() * count_parts(p.dim), n_warp * WARP, p.plan.combine_bytes, stream)
        .run(combine_kernel, p);
}

template <int DIM> void launch_in_f16(const Job & p, std::optional<CacheTypes> quantized, void * stream) {
    quantized ? launch<GGML_SSD_F16, DIM>(p, QuantizedCache<part_channels(DIM)>{*quantized}, stream)
              : launch<GGML_SSD_F16, DIM>(p, PlainCache{}, stream);
}

} // namespace
} // namespace attention

void attend(const AttentionProblem & problem, const ssd::attention::Plan & plan, void * scratch, int ordinal,
            void * stream, std::optional<CacheTypes> quantized, const ssd::attention::Preparation * preparation) {
    using namespace attention;
    const OnDevice device(ordinal);
    Job job(problem, plan, scratch);
    if (plan.prepares_inline) {
        job.preparation = *preparation;
        job.q = preparation->q().as_heads(problem.n_query);
    } else if (preparation) {
        job.q = prepare(problem, *preparation, align_scratch(scratch) + plan.prepared_q, plan.ring.dependent_launch,
                        ordinal, stream);
    }
    if (plan.is_resident) {
        attend_resident(job, stream);
    } else if (problem.k.type == GGML_SSD_BF16) {
        launch<GGML_SSD_BF16, ring::DIM>(job, PlainCache{}, stream);
    } else {
        (job.dim == 64    ? launch_in_f16<64>
         : job.dim == 128 ? launch_in_f16<128>
                          : launch_in_f16<256>)(job, quantized, stream);
    }
    if (plan.n_split > 1) {
        combine(job, stream);
    }
}

} // namespace ssd::cuda
