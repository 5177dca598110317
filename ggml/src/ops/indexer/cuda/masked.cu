// The indexer on llama.cpp's operands. The mask is as large as a head's products, so it is read once, at the memory's
// speed, and the scoring kernel goes back to it only for the pages where it is mixed.

#include "ops/indexer/cuda/score.cuh"
#include "ops/indexer/kernels.h"

namespace ssd::cuda {
namespace indexer {
namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int KEY_PIECES = Slot<GGML_SSD_F16>::PIECES;
constexpr int MASK_PAGES = 8; // that a warp reads at once

__global__ void gather_kernel(const __grid_constant__ KeyGather g) {
    const int64_t i = int64_t(blockIdx.x) * THREADS + threadIdx.x;
    if (i < int64_t(g.n_key) * KEY_PIECES) {
        const int cell = g.cells[i / KEY_PIECES];
        const char * key = static_cast<const char *>(g.cache) + cell * g.cell_bytes;
        static_cast<uint4 *>(g.pages)[i] =
            unsigned(cell) < unsigned(g.n_cell) ? reinterpret_cast<const uint4 *>(key)[i % KEY_PIECES] : uint4{};
    }
}

struct Prepared {
    Sequence * sequences;
    uint2 * q;
    float * q_units;
    MaskKind * mask_kinds;
};

SSD_DEVICE void classify_mask(const MaskedScores & p, int token, int first_page, MaskKind * kinds) {
    Quad values[MASK_PAGES];
    SSD_UNROLL
    for (int i = 0; i < MASK_PAGES; ++i) {
        values[i] =
            Quad::at(p.mask + token * p.mask_pitch + lesser(first_page + i, p.n_page - 1) * PAGE_KEYS + 4 * lane());
    }
    SSD_UNROLL
    for (int i = 0; i < MASK_PAGES; ++i) {
        const auto are_all = [&](float x) {
            const Quad & v = values[i];
            return __all_sync(ALL_LANES, v[0] == x && v[1] == x && v[2] == x && v[3] == x);
        };
        const MaskKind kind = are_all(0) ? ALL_ZERO : are_all(-INFINITY) ? ALL_HIDDEN : MIXED;
        if (lane() == 0 && first_page + i < p.n_page) {
            kinds[int64_t(token) * p.n_page + first_page + i] = kind;
        }
    }
}

// The first warps round a row of Q each, and the others classify the mask.
__global__ void prepare_kernel(const __grid_constant__ MaskedScores p, int run_pages, Prepared to) {
    ptx::release_next_launch();
    const int64_t own = int64_t(blockIdx.x) * WARPS + warp();
    const int per_token = ceil_div(p.n_page, MASK_PAGES);
    if (own == 0 && lane() == 0) {
        // With the queries placed after the last page, they score every page.
        to.sequences[0] = {0, p.n_token, p.n_page * PAGE_KEYS, p.n_page, 0};
        to.sequences[1].first_task = count_tasks(to.sequences[0], p.n_head, run_pages);
    }
    if (own < p.n_row()) {
        const RoundedRow<GGML_SSD_F16> row(Quad::at(p.q + own * ring::DIM + 4 * lane()));
        to.q[own * WARP + lane()] = row.words;
        if (lane() == 0) {
            to.q_units[own] = row.unit;
        }
    } else if (const int64_t part = own - p.n_row(); part / per_token < p.n_token) {
        classify_mask(p, int(part / per_token), int(part % per_token) * MASK_PAGES, to.mask_kinds);
    }
}

} // namespace
} // namespace indexer

void gather_keys(const KeyGather & gather, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const Grid keys{dim3(ceil_div(gather.n_key, indexer::THREADS / indexer::KEY_PIECES)), indexer::THREADS, 0,
                    static_cast<cudaStream_t>(stream)};
    keys.run(indexer::gather_kernel, gather);
}

void score_masked(const MaskedScores & p, const ssd::indexer::Plan & plan, int ordinal, void * queue) {
    using namespace indexer;
    const OnDevice device(ordinal);
    const auto stream = static_cast<cudaStream_t>(queue);
    char * workspace = align_scratch(p.workspace);
    const Prepared prepared{
        reinterpret_cast<Sequence *>(workspace), reinterpret_cast<uint2 *>(workspace + plan.rounded_q),
        reinterpret_cast<float *>(workspace + plan.q_units), reinterpret_cast<MaskKind *>(workspace + plan.mask_kinds)};
    Scoring s{};
    s.n_seq = 1;
    s.n_head = p.n_head;
    s.run_pages = plan.run_pages;
    s.n_slot = plan.ring.n_slot;
    s.sequences = prepared.sequences;
    s.q = prepared.q;
    s.keys = p.pages;
    s.table_pitch = p.n_page;
    s.scores = p.is_staged ? reinterpret_cast<float *>(workspace + plan.scores) : p.scores;
    s.head_stride = p.n_page;
    s.token_stride = s.head_stride * p.n_head;
    s.q_units = prepared.q_units;
    s.mask_kinds = prepared.mask_kinds;
    s.mask = p.mask;
    s.mask_pitch = p.mask_pitch;

    const int64_t n_warp = p.n_row() + int64_t(p.n_token) * ceil_div(p.n_page, MASK_PAGES);
    Grid{dim3(unsigned(ceil_div(n_warp, WARPS))), THREADS, 0, stream}.run(prepare_kernel, p, plan.run_pages, prepared);
    scoring_grid(plan, stream).run(score_kernel<GGML_SSD_F16, true>, s);
    if (p.is_staged) {
        check(cudaMemcpyAsync(p.scores, s.scores, p.n_token * s.token_stride * 4, cudaMemcpyDeviceToDevice, stream),
              "copying the scores");
    }
}

} // namespace ssd::cuda
