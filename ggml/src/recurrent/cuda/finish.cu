// What follows a recurrence: out = in / sqrt(mean(in^2) + epsilon) * weights, with a block for each row. Further blocks
// copy to the caches.

#include "arch/activations.cuh"
#include "arch/ptx/barrier.cuh"
#include "arch/reductions.cuh"
#include "recurrent/kernels.h"
#include "runtime/cuda/chained.h"

namespace ssd::cuda {
namespace {

// A prompt's block holds its whole row. A short step's has THREADS, and takes a row PIECE at a time.
constexpr int ROW_QUADS = 8, MAX_ROW_THREADS = MAX_NORM_LENGTH / 4 / ROW_QUADS;
constexpr int THREADS = 256, PIECE_QUADS = 2, PIECE = THREADS * PIECE_QUADS * 4;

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
    for (int64_t at = int64_t(block) * PIECE; at < size; at += int64_t(n_block) * PIECE) {
        Piece(from + at, size - at).store(to + at, size - at);
    }
}

SSD_DEVICE void normalise(const float * in, const float * weights, float epsilon, int length, float * out) {
    Piece values(in, length), factors(weights, length);
    float squares = 0;
    for (int at = 0; at < length; at += PIECE) {
        squares = (at == 0 ? values : Piece(in + at, length - at)).add_squares_to(squares);
    }
    const float scale = inverse_rms(over_block<warp_sum>(squares), length, epsilon);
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

// A block for each of `n_row` rows of the norm, and then `n_copier` for each sequence.
__global__ void __launch_bounds__(THREADS)
    commit_kernel(const __grid_constant__ CommitProblem m, int n_row, int n_copier) {
    ptx::release_next_launch();
    ptx::await_previous_launch();
    const FinishProblem & f = m.finish;
    if (const int row = blockIdx.x; row < n_row) {
        const int64_t offset = int64_t(row) * f.length;
        f.weights
            ? normalise(f.in + offset, f.weights + row % f.n_group * f.length, f.epsilon, f.length, f.out + offset)
            : copy_share(f.in + offset, f.out + offset, f.length, 0, 1);
        return;
    }
    const int seq = (blockIdx.x - n_row) / n_copier, copier = (blockIdx.x - n_row) % n_copier;
    const bool crossed = m.crossed[seq];
    const HistoryStore & store = m.next_history;
    for (int window = 0; window < store.n_window; ++window) {
        if (const int slot = store.slot_of(window); slot >= 0 && slot < store.n_slot) {
            copy_share(m.histories + (int64_t(seq) * store.n_window + window) * m.history_size,
                       store.data + slot * store.stride_slot + seq * store.stride_seq, m.history_size, copier,
                       n_copier);
        }
    }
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
    const int n_copier = ceil_div(problem.history_size, PIECE);
    const auto commit = [&](int n_row, int n_seq) {
        chained(link, n_row + n_seq * n_copier, THREADS, 0, stream).run(commit_kernel, problem, n_row, n_copier);
    };
    commit(problem.norms_last ? 0 : problem.finish.n_row, problem.n_seq);
    if (problem.norms_last) {
        commit(problem.finish.n_row, 0);
    }
}

} // namespace ssd::cuda
