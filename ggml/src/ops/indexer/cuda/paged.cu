// The indexer on a paged, ragged batch: one launch checks it and numbers its tasks, one scores, and one selects.

#include "ops/indexer/cuda/score.cuh"
#include "ops/indexer/kernels.h"

namespace ssd::cuda {
namespace indexer {
namespace {

constexpr int SELECTED = GGML_SSD_SELECTED_PAGES;
constexpr int SCHEDULE_THREADS = 512, SELECT_WARPS = 4;

SSD_DEVICE ggml_ssd_index_fault find_fault(const IndexProblem & p) {
    bool bad_queries = p.cu_queries[0] != 0 || p.cu_queries[p.n_seq] != p.n_token, bad_length = false, bad_page = false;
    for (int seq = threadIdx.x; seq < p.n_seq; seq += SCHEDULE_THREADS) {
        const int64_t n_query = int64_t(p.cu_queries[seq + 1]) - p.cu_queries[seq];
        bad_queries |= n_query < 0;
        bad_length |= p.lengths[seq] < n_query || p.lengths[seq] > p.max_keys;
    }
    const int pitch = p.max_pages();
    for (int i = threadIdx.x; i < p.n_seq * pitch; i += SCHEDULE_THREADS) {
        bad_page |= (unsigned(p.page_table[i]) >= unsigned(p.n_page)) & (i % pitch * PAGE_KEYS < p.lengths[i / pitch]);
    }
    return __syncthreads_or(bad_queries)  ? GGML_SSD_INDEX_BAD_QUERIES
           : __syncthreads_or(bad_length) ? GGML_SSD_INDEX_BAD_LENGTH
           : __syncthreads_or(bad_page)   ? GGML_SSD_INDEX_BAD_PAGE
                                          : GGML_SSD_INDEX_SOUND;
}

// One block. After a fault there are no tasks, so the scoring kernel need check nothing.
__global__ void schedule_kernel(const __grid_constant__ IndexProblem p, int run_pages, Sequence * sequences) {
    ptx::release_next_launch();
    const ggml_ssd_index_fault fault = find_fault(p);
    if (warp() > 0) {
        return;
    }
    int n_task = 0;
    for (int first = 0; !fault && first < p.n_seq; first += WARP) {
        const int seq = first + lane();
        Sequence sequence{};
        if (seq < p.n_seq) {
            const int n_query = p.cu_queries[seq + 1] - p.cu_queries[seq], length = p.lengths[seq];
            sequence = {p.cu_queries[seq], n_query, length - n_query, greater(length - 1, 0) / PAGE_KEYS, 0};
        }
        const int own = count_tasks(sequence, p.n_head, run_pages);
        int so_far = own;
        SSD_UNROLL
        for (int distance = 1; distance < WARP; distance *= 2) {
            const int before = __shfl_up_sync(ALL_LANES, so_far, distance);
            so_far += lane() >= distance ? before : 0;
        }
        sequence.first_task = n_task + so_far - own;
        if (seq < p.n_seq) {
            sequences[seq] = sequence;
        }
        n_task += __shfl_sync(ALL_LANES, so_far, WARP - 1);
    }
    if (lane() == 0) {
        sequences[p.n_seq].first_task = n_task;
        *p.fault = fault;
    }
}

// Lane i gets the page with the i-th best score, for i under SELECTED - 1. Pages come in order, and one displaces only
// those that it beats, so a tie goes to the lower. Scores are never -inf or NaN.
SSD_DEVICE int rank_pages(const float * scores, int n_page) {
    float kept = -INFINITY;
    int kept_page = -1;
    const auto load = [&](int first) { return first + lane() < n_page ? scores[first + lane()] : -INFINITY; };
    float coming = load(0);
    for (int first = 0; first < n_page; first += WARP) {
        const float score = coming;
        coming = load(first + WARP);
        const float last_kept = __shfl_sync(ALL_LANES, kept, SELECTED - 2);
        for (unsigned better = __ballot_sync(ALL_LANES, score > last_kept); better; better &= better - 1) {
            const int from = __ffs(better) - 1;
            const float entrant = __shfl_sync(ALL_LANES, score, from);
            const float above = __shfl_up_sync(ALL_LANES, kept, 1);
            const int above_page = __shfl_up_sync(ALL_LANES, kept_page, 1);
            if (entrant > kept) {
                const bool is_its_place = lane() == 0 || entrant <= above;
                kept = is_its_place ? entrant : above;
                kept_page = is_its_place ? first + from : above_page;
            }
        }
    }
    return kept_page;
}

// A warp for each row.
__global__ void select_kernel(const __grid_constant__ IndexProblem p, const __grid_constant__ Scoring s) {
    ptx::await_previous_launch();
    const int row = blockIdx.x * SELECT_WARPS + warp(), token = row / p.n_head;
    if (row >= p.n_row()) {
        return;
    }
    int page = -1;
    if (*p.fault == GGML_SSD_INDEX_SOUND) {
        const Sequence & sequence = s.sequences[find_sequence(s.sequences, p.n_seq, &Sequence::first_token, token)];
        const int local = (sequence.first_position + token - sequence.first_token) / PAGE_KEYS;
        if (local < SELECTED) {
            page = lane() <= local ? lane() : -1;
        } else {
            const int ranked = rank_pages(s.scores + row % p.n_head * s.head_stride + token * s.token_stride, local);
            page = lane() == SELECTED - 1 ? local : ranked;
        }
    }
    if (lane() < SELECTED) {
        p.selected[int64_t(row) * SELECTED + lane()] = page;
    }
}

} // namespace
} // namespace indexer

void index_pages(const IndexProblem & p, const ssd::indexer::Plan & plan, void * scratch, int ordinal, void * queue) {
    using namespace indexer;
    const OnDevice device(ordinal);
    const auto stream = static_cast<cudaStream_t>(queue);
    const bool is_fp8 = plan.instruction == Instruction::MMA_E4M3;
    if (is_fp8) {
        require_fp8_toolkit();
    }
    char * const base = align_scratch(scratch);
    Sequence * sequences = reinterpret_cast<Sequence *>(base);
    Scoring s{};
    s.n_seq = p.n_seq;
    s.n_head = p.n_head;
    s.run_pages = plan.run_pages;
    s.n_slot = plan.ring.n_slot;
    s.sequences = sequences;
    s.q = p.q;
    s.keys = p.keys;
    s.page_table = p.page_table;
    s.table_pitch = p.max_pages();
    s.scores = p.scores ? p.scores : reinterpret_cast<float *>(base + plan.scores);
    s.token_stride = p.scores ? p.score_pitch : p.max_pages();
    s.head_stride = s.token_stride * p.n_token;

    Grid{dim3(1), SCHEDULE_THREADS, 0, stream}.run(schedule_kernel, p, plan.run_pages, sequences);
    scoring_grid(plan, stream).run(is_fp8 ? score_kernel<GGML_SSD_E4M3, false> : score_kernel<GGML_SSD_F16, false>, s);
    if (p.selected && p.n_token > 0) {
        const Grid rows{dim3(ceil_div(p.n_row(), SELECT_WARPS)), SELECT_WARPS * WARP, 0, stream,
                        plan.ring.dependent_launch};
        rows.run(select_kernel, p, s);
    }
}

} // namespace ssd::cuda
