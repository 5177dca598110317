// Attention for a prompt, on Hopper. A block takes a tile of packed rows: one warpgroup fetches, and two multiply.

#include "ops/attention/kernels.h"
#include "ops/attention/prefill/cuda/consumer.cuh"
#include "ops/attention/prefill/cuda/latent_consumer.cuh"
#include "ops/attention/prefill/cuda/producer.cuh"
#include "ops/attention/prefill/kernels.h"
#include "runtime/cuda/launching.h"
#include "runtime/cuda/tensor_map.h"

#include <type_traits>

namespace ssd::prefill_attention {
namespace {

constexpr int MERGE_WARPS = 8, MERGE_BATCH = 4;

struct Maps {
    CUtensorMap k, v;
};

template <int DIM>
__global__ void __launch_bounds__(THREADS, 1)
    prefill_kernel([[maybe_unused]] const __grid_constant__ Job p, [[maybe_unused]] const __grid_constant__ Maps maps,
                   [[maybe_unused]] float * states) {
    if constexpr (ptx::HAS_WGMMA && DIM > 0) {
        if (threadIdx.x == 0) {
            constexpr int RELEASING_WARPS = is_latent(DIM) ? GROUP_WARPS : CONSUMER_WARPS;
            Stages<DIM>::template ring<0>().init(PRODUCER_WARPS, RELEASING_WARPS * WARP);
            Stages<DIM>::template ring<1>().init(PRODUCER_WARPS, RELEASING_WARPS);
            ptx::proxy_fence_shared();
        }
        __syncthreads();
        if (const int role = warp(); role >= CONSUMER_WARPS) {
            ptx::lower_registers<56>();
            if (role < CONSUMER_WARPS + PRODUCER_WARPS) {
                Producer<DIM, 0>(p, &maps.k, role % PRODUCER_WARPS).run();
            } else {
                Producer<DIM, 1>(p, is_latent(DIM) ? &maps.k : &maps.v, role % PRODUCER_WARPS).run();
            }
        } else {
            ptx::raise_registers<224>();
            std::conditional_t<is_latent(DIM), LatentConsumer<DIM>, Consumer<DIM>>(p, role).run(states);
        }
    }
}

// A warp merges the splits of one part of an output row.
__global__ void __launch_bounds__(MERGE_WARPS * WARP)
    merge_kernel(const __grid_constant__ Job p, const float * states) {
    const int64_t number = int64_t(blockIdx.x) * MERGE_WARPS + warp();
    const int slab_row = int(number / count_parts(p.dim)), width = part_channels(p.dim), n_split = p.plan.n_split;
    const int query = slab_row / p.slab_query_heads(),
              head = p.first_kv_head * p.group() + slab_row % p.slab_query_heads();
    if (query < p.n_seq * p.n_query && 4 * lane() < width) {
        const cuda::attention::Output output(p, query / p.n_query, query % p.n_query, head,
                                             int(number % count_parts(p.dim)));
        cuda::attention::SoftmaxState state;
        for (int first = 0; first < n_split; first += MERGE_BATCH) {
            state.merge<MERGE_BATCH>(states + (number * n_split + first) * ssd::attention::SOFTMAX_FLOATS,
                                     n_split - first);
        }
        state.result(p, output).store(static_cast<float *>(p.out.data) + output.start);
    }
}

// A cache that is not F16 has none, unless it is expanded.
CUtensorMap map_of(const Job & p, bool is_v, char * scratch) {
    if (int(is_v) >= p.n_cache() || (p.needs_decoding(is_v) && !p.plan.expands)) {
        return {};
    }
    const bool is_own = p.is_expanded(is_v);
    const int n_row = is_own ? p.plan.n_key_tile * tile_keys(p.dim) : p.cache_rows();
    const int64_t n_head = is_own ? p.plan.slab_heads : p.n_kv_head;
    const ggml_ssd_heads expanded{scratch + p.plan.expanded[is_v], p.dim, n_head * p.dim, n_row * n_head * p.dim,
                                  GGML_SSD_F16};
    const ggml_ssd_heads & cache = is_own ? expanded : is_v ? p.v : p.k;
    const auto bytes = [](int64_t stride) { return cuuint64_t(2 * stride); };
    return tensor_map(
        {CU_TENSOR_MAP_DATA_TYPE_UINT16,
         cache.data,
         4,
         {cuuint64_t(p.dim), cuuint64_t(n_row), cuuint64_t(n_head), cuuint64_t(p.page_table && !is_own ? 1 : p.n_seq)},
         {bytes(cache.stride_token), bytes(cache.stride_head), bytes(cache.stride_seq)},
         {PANEL_CHANNELS, cuuint32_t(tile_keys(p.dim)), 1, 1},
         CU_TENSOR_MAP_SWIZZLE_128B});
}

template <int DIM> void launch(const Job & p, const Maps & maps, float * states, cudaStream_t stream) {
    const Grid config{dim3(p.n_seq * p.plan.slab_heads * p.plan.n_row_tile * p.plan.n_split), THREADS,
                      Stages<DIM>::BYTES, stream};
    config.run(prefill_kernel<DIM>, p, maps, states);
}

} // namespace

void attend(const Problem & problem, const Plan & plan, const ssd::attention::Preparation * preparation, void * kept,
            void * scratch, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const auto own = static_cast<cudaStream_t>(stream);
    char * const base = align_scratch(scratch);
    float * const states = reinterpret_cast<float *>(base + plan.states);
    Job job(problem, plan, kept);
    if (preparation) {
        job.q = prepare(problem, *preparation, base + plan.prepared_q, false, ordinal, stream);
    }
    const Maps maps{map_of(job, false, base), map_of(job, true, base)};
    for (; job.first_kv_head < job.n_kv_head; job.first_kv_head += plan.slab_heads) {
        for (int is_v = 0; is_v < job.n_cache(); ++is_v) {
            if (job.is_expanded(is_v)) {
                expand(job, is_v, base + plan.expanded[is_v], stream);
            }
        }
        (job.dim == 64    ? launch<64>
         : job.dim == 128 ? launch<128>
         : job.dim == 256 ? launch<256>
         : job.dim == 512 ? launch<512>
                          : launch<576>)(job, maps, states, own);
        if (plan.n_split > 1) {
            const int n_part = job.n_seq * job.n_query * job.slab_query_heads() * count_parts(job.dim);
            Grid{dim3(ceil_div(n_part, MERGE_WARPS)), MERGE_WARPS * WARP, 0, own}.run(merge_kernel, job, states);
        }
    }
}

} // namespace ssd::prefill_attention
