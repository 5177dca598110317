// What follows a recurrence: out = in / sqrt(mean(in^2) + epsilon) * weights, with a block for each row. Further blocks
// copy to the caches.

#include "arch/activations.cuh"
#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/reductions.cuh"
#include "recurrent/kernels.h"
#include "runtime/cuda/chained.h"

namespace ssd::cuda {
namespace {

// A prompt's block holds its whole row. A short step's takes a row PIECE at a time. It has so few THREADS that the next
// product's block fits beside it and the mixer's.
constexpr int ROW_QUADS = 8, MAX_ROW_THREADS = MAX_NORM_LENGTH / 4 / ROW_QUADS;
constexpr int THREADS = 128, PIECE_QUADS = 3, PIECE = THREADS * PIECE_QUADS * 4;

// Some floats in a block's registers, with N quads for each thread.
template <int N> struct Held {
    SSD_DEVICE static int column(int i) {
        return N == PIECE_QUADS ? int(i * THREADS + threadIdx.x) * 4 : quad_column(i);
    }

    template <class Length> SSD_DEVICE Held(const float * from, Length length) {
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            quads[i] = column(i) < length ? Quad::at(from + column(i)) : Quad{};
        }
    }

    SSD_DEVICE float add_squares_to(float sum) const {
        SSD_UNROLL
        for (const Quad & quad : quads) {
            sum = add_squares(sum, quad);
        }
        return sum;
    }

    SSD_DEVICE void store(float * to, int64_t length) const {
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            if (column(i) < length) {
                quads[i].store(to + column(i));
            }
        }
    }

    Quad quads[N];
};

using Piece = Held<PIECE_QUADS>;

// With no weights it is a copy.
SSD_DEVICE void finish_row(const float * in, const float * weights, float epsilon, int length, float * out) {
    const Held<ROW_QUADS> row(in, length);
    const float scale = weights ? inverse_rms(over_block<warp_sum>(row.add_squares_to(0)), length, epsilon) : 1;
    SSD_UNROLL
    for (int i = 0; i < ROW_QUADS; ++i) {
        if (const int column = quad_column(i); column < length) {
            normed(row.quads[i], scale, weights ? Quad::at(weights + column) : Quad{{1, 1, 1, 1}}).store(out + column);
        }
    }
}

__global__ void __launch_bounds__(MAX_ROW_THREADS) finish_kernel(const FinishProblem p, int pieces_per_snapshot) {
    if (blockIdx.x < p.n_row) {
        // Last rows first: the scan has just written them, so they are still in the L2 cache.
        const int row = p.n_row - 1 - blockIdx.x;
        const int64_t offset = int64_t(row) * p.length;
        finish_row(p.in + offset, p.weights ? p.weights + row % p.n_group * p.length : nullptr, p.epsilon, p.length,
                   p.out + offset);
        return;
    }
    const int piece = blockIdx.x - p.n_row, k = piece / pieces_per_snapshot;
    const int64_t offset = int64_t(piece % pieces_per_snapshot) * p.length;
    finish_row(p.states + k * p.snapshot_size + offset, nullptr, 0,
               int(lesser<int64_t>(p.length, p.snapshot_size - offset)),
               p.cache + k * p.cache_stride_snapshot + offset);
}

// One block's share of a copy that `n_block` make.
SSD_DEVICE void copy_share(const float * from, float * to, int64_t size, int block, int n_block) {
#pragma unroll 1
    for (int64_t at = int64_t(block) * PIECE; at < size; at += int64_t(n_block) * PIECE) {
        Piece(from + at, size - at).store(to + at, size - at);
    }
}

SSD_DEVICE void normalise(const float * in, const float * weights, float epsilon, int length, float * out) {
    Piece values(in, length), factors(weights, length);
    float squares = 0;
#pragma unroll 1
    for (int at = 0; at < length; at += PIECE) {
        squares = (at == 0 ? values : Piece(in + at, length - at)).add_squares_to(squares);
    }
    const float scale = inverse_rms(over_block<warp_sum>(squares), length, epsilon);
#pragma unroll 1
    for (int at = 0; at < length; at += PIECE) {
        if (at > 0) {
            values = Piece(in + at, length - at);
            factors = Piece(weights + at, length - at);
        }
        SSD_UNROLL
        for (int i = 0; i < PIECE_QUADS; ++i) {
            values.quads[i] = normed(values.quads[i], scale, factors.quads[i]);
        }
        values.store(out + at, length - at);
    }
}

// Of the norm. A warp takes a row that is one quad for each lane, as a delta net's head is.
SSD_ANYWHERE int block_rows(const FinishProblem & f) { return f.weights && f.length == 4 * WARP ? THREADS / WARP : 1; }

SSD_DEVICE void commit_row(const FinishProblem & f) {
    const bool is_warps = block_rows(f) > 1;
    const int row = is_warps ? blockIdx.x * block_rows(f) + threadIdx.x / WARP : blockIdx.x;
    const int64_t offset = int64_t(row) * f.length, own = 4 * lane();
    const float * const weights = f.weights ? f.weights + computed_here(row % f.n_group) * int64_t(f.length) : nullptr;
    if (weights && !is_warps && threadIdx.x == 0) {
        ptx::prefetch_bulk(weights, 4 * f.length);
    }
    ptx::await_previous_launch();
    if (!weights) {
        copy_share(f.in + offset, f.out + offset, f.length, 0, 1);
    } else if (!is_warps) {
        normalise(f.in + offset, weights, f.epsilon, f.length, f.out + offset);
    } else if (row < f.n_row) {
        const Quad values = Quad::at(f.in + offset + own), factors = Quad::at(weights + own);
        normed(values, inverse_rms(warp_sum(add_squares(0, values)), 4 * WARP, f.epsilon), factors)
            .store(f.out + offset + own);
    }
}

// `n_normer` blocks for the rows of the norm, and then `n_copier` for each sequence: one for each piece of each
// of its histories.
__global__ void __launch_bounds__(THREADS, HAS_ASYNC_COPIES ? 10 : 8) // Turing has 1024 threads an SM
    commit_kernel(const __grid_constant__ CommitProblem m, int n_normer, int n_copier) {
    ptx::release_next_launch();
    const FinishProblem & f = m.finish;
    if (int(blockIdx.x) < n_normer) {
        return commit_row(f);
    }
    const int seq = computed_here((blockIdx.x - n_normer) / n_copier), copier = blockIdx.x - n_normer - seq * n_copier;
    ptx::await_previous_launch();
    const bool crossed = m.crossed[seq];
    const HistoryStore & store = m.next_history;
    const int n_piece = ceil_div(m.history_size, PIECE), window = copier / n_piece, at = copier % n_piece * PIECE;
    const Piece piece(m.histories + (int64_t(seq) * store.n_window + window) * m.history_size + at,
                      m.history_size - at);
    if (const int slot = store.slot_of(window); slot >= 0 && slot < store.n_slot) {
        piece.store(store.data + slot * store.stride_slot + seq * store.stride_seq + at, m.history_size - at);
    }
#pragma unroll 1
    for (int k = 0; k < f.n_snapshot && crossed; ++k) {
        copy_share(f.states + k * f.snapshot_size + seq * m.state_size,
                   f.cache + k * f.cache_stride_snapshot + seq * m.state_size, m.state_size, copier, n_copier);
    }
}

} // namespace

void finish_mixer(const FinishProblem & p, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const int pieces = int(ceil_div(p.snapshot_size, p.length));
    const int n_thread = lesser(round_up(ceil_div(p.length, 4 * 5), WARP), MAX_ROW_THREADS);
    Grid{dim3(p.n_row + p.n_snapshot * pieces), n_thread, 0, static_cast<cudaStream_t>(stream)}.run(finish_kernel, p,
                                                                                                    pieces);
}

void commit_mixer(const CommitProblem & problem, const Link & link, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const int n_copier = ceil_div(problem.history_size, PIECE) * problem.next_history.n_window;
    const auto commit = [&](int n_row, int n_seq) {
        const int n_normer = ceil_div(n_row, block_rows(problem.finish));
        chained(link, n_normer + n_seq * n_copier, THREADS, 0, stream).run(commit_kernel, problem, n_normer, n_copier);
    };
    commit(problem.norms_last ? 0 : problem.finish.n_row, problem.n_seq);
    if (problem.norms_last) {
        commit(problem.finish.n_row, 0);
    }
}

} // namespace ssd::cuda
