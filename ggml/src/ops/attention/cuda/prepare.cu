// A preparation as a launch of its own. A block takes some of one token's heads: those of k, of v, and then of q.

#include "arch/ptx/barrier.cuh"
#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/kernels.h"
#include "runtime/cuda/chained.h"

namespace ssd::cuda {
namespace attention {
namespace {

constexpr int THREADS = 256;
constexpr int BATCH = 3; // heads that a holder loads at once

struct PreparingJob : Preparation {
    float * prepared_q; // dense
    int n_token, n_head, n_kv_head, n_all_head;
};

template <int DIM> __global__ void __launch_bounds__(THREADS) prepare_kernel(const __grid_constant__ PreparingJob p) {
    using OwnHead = Head<DIM>;
    constexpr int HOLDERS = THREADS / OwnHead::LANES;
    Rotation<DIM> & rotation = *reinterpret_cast<Rotation<DIM> *>(dynamic_shared());
    const int token = blockIdx.x, first = blockIdx.y * BATCH * HOLDERS + OwnHead::holder();
    const auto kind_of = [&](int number) { return (number >= p.n_kv_head) + (number >= 2 * p.n_kv_head); };
    const auto source_of = [&](int number) -> const Source & { return p.sources[(kind_of(number) + 1) % 3]; };
    const auto head_of = [&](int number) { return number - kind_of(number) * p.n_kv_head; };

    Rotator<DIM> rotator;
    rotator.fetch_frequency(p.rope);
    ptx::release_next_launch();
    ptx::await_previous_launch();

    OwnHead heads[BATCH] = {};
    SSD_UNROLL
    for (int i = 0; i < BATCH; ++i) {
        if (const int number = first + i * HOLDERS; number < p.n_all_head) {
            heads[i] = OwnHead::at(source_of(number).at(token, head_of(number)));
        }
    }
    const int64_t k_row = p.stores[0].rows[token], v_row = p.stores[1].rows[token];
    rotator.fill(&rotation, p.rope, token, 1, p.n_token);
    __syncthreads();

    SSD_UNROLL
    for (int i = 0; i < BATCH; ++i) {
        const int number = first + i * HOLDERS, kind = kind_of(number), head = head_of(number);
        heads[i].prepare(p, source_of(number), OwnHead::weights_of(source_of(number)), rotation);
        if (kind < 2) {
            heads[i].store(p.stores[kind], kind ? v_row : k_row, head);
        } else if (number < p.n_all_head) {
            heads[i].store(p.prepared_q + (int64_t(token) * p.n_head + head) * DIM);
        }
    }
}

template <int DIM> void launch(const PreparingJob & p, bool dependent_launch, void * stream) {
    const dim3 blocks(p.n_token, ceil_div(p.n_all_head, BATCH * THREADS / Head<DIM>::LANES));
    chained({dependent_launch, 0, 0}, blocks, THREADS, sizeof(Rotation<DIM>), stream).run(prepare_kernel<DIM>, p);
}

} // namespace
} // namespace attention

ggml_ssd_heads prepare(const AttentionProblem & p, const ssd::attention::Preparation & preparation, void * room,
                       bool dependent_launch, int ordinal, void * stream) {
    using namespace attention;
    const OnDevice device(ordinal);
    const bool changes_q = preparation.q().changes();
    const PreparingJob job{preparation,         static_cast<float *>(room),
                           p.n_seq * p.n_query, p.n_head,
                           p.n_kv_head,         2 * p.n_kv_head + (changes_q ? p.n_head : 0)};
    (p.dim == 64 ? launch<64> : p.dim == 128 ? launch<128> : launch<256>)(job, dependent_launch, stream);
    const Source prepared{job.prepared_q, p.dim, int64_t(p.n_head) * p.dim, nullptr, 0, false};
    return (changes_q ? prepared : preparation.q()).as_heads(p.n_query);
}

} // namespace ssd::cuda
