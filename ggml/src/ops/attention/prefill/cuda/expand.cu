// Expands a slab of a cache to F16. A thread takes a block of 32 channels. A key that no query sees gets zeros.

#include "ops/attention/prefill/cuda/job.cuh"
#include "runtime/cuda/launching.h"
#include "weights/formats.cuh"

namespace ssd::prefill_attention {
namespace {

constexpr int THREADS = 256;

template <WeightType TYPE>
__global__ void __launch_bounds__(THREADS)
    expand_kernel(const __grid_constant__ Job p, const ggml_ssd_heads cache, uint4 * to) {
    const int head_blocks = p.dim / QUARTER, key_blocks = p.plan.slab_heads * head_blocks, seq = blockIdx.y;
    const int n_key = p.plan.n_key_tile * tile_keys(p.dim), own = blockIdx.x * THREADS + threadIdx.x;
    if (own >= n_key * key_blocks) {
        return;
    }
    const int row = p.rows(seq, 0)[own / key_blocks], head = p.first_kv_head + own % key_blocks / head_blocks;
    const char * const blocks =
        static_cast<const char *>(cache.data) + 2 * offset_of(cache, p.page_table ? 0 : seq, greater(row, 0), head);
    to += (int64_t(seq) * n_key * key_blocks + own) * 4;
    const auto store = [&](auto piece) {
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            to[i] = row == NO_ROW ? uint4{} : piece(i);
        }
    };
    if constexpr (TYPE == WeightType::BF16) {
        const uint4 * const from = reinterpret_cast<const uint4 *>(blocks) + own % head_blocks * 4;
        const uint4 pieces[] = {from[0], from[1], from[2], from[3]};
        store([&](int i) { return to_f16(pieces[i]); });
    } else {
        using Format = decltype(format_of<TYPE>());
        const Codes<__half> c = Format::template codes_of<__half>(Format::block_at(blocks, own % head_blocks));
        store([&](int i) { return c.eight(i); });
    }
}

} // namespace

void expand(const Job & job, bool is_v, char * to, void * stream) {
    const int n_block = job.plan.n_key_tile * tile_keys(job.dim) * job.plan.slab_heads * (job.dim / QUARTER);
    const Grid config{dim3(ceil_div(n_block, THREADS), job.n_seq), THREADS, 0, static_cast<cudaStream_t>(stream)};
    config.run(job.type(is_v) == WeightType::Q8_0   ? expand_kernel<WeightType::Q8_0>
               : job.type(is_v) == WeightType::Q4_0 ? expand_kernel<WeightType::Q4_0>
                                                    : expand_kernel<WeightType::BF16>,
               job, is_v ? job.v : job.k, reinterpret_cast<uint4 *>(to));
}

} // namespace ssd::prefill_attention
