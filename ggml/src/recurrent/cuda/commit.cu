// The launch that follows a short step's recurrence: the norm, and what goes to the caches last.

#include "arch/ptx/barrier.cuh"
#include "arch/reductions.cuh"
#include "recurrent/kernels.h"
#include "runtime/cuda/chained.h"

namespace ssd::cuda {
namespace {

constexpr int THREADS = 256, BATCH = 2; // quads that a thread asks for at once
constexpr int PIECE = THREADS * BATCH * 4;

SSD_DEVICE int column_of(int i) { return (i * THREADS + threadIdx.x) * 4; }

// A block's part of some floats.
struct Piece {
    SSD_DEVICE Piece(const float * from, int64_t length) {
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            quads[i] = from && column_of(i) < length ? Quad::at(from + column_of(i)) : Quad{};
        }
    }

    SSD_DEVICE float & operator[](int i) { return quads[i / 4].v[i % 4]; }

    SSD_DEVICE void store(float * to, int64_t length) const {
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            if (column_of(i) < length) {
                quads[i].store(to + column_of(i));
            }
        }
    }

    Quad quads[BATCH];
};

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
        Piece piece = at == 0 ? values : Piece(in + at, length - at);
        SSD_UNROLL
        for (int i = 0; i < 4 * BATCH; ++i) {
            squares = fmaf(piece[i], piece[i], squares);
        }
    }
    const float scale = rsqrtf(over_block<warp_sum>(squares) / float(length) + epsilon);
    for (int at = 0; at < length; at += PIECE) {
        if (at > 0) {
            values = Piece(in + at, length - at);
            factors = Piece(weights + at, length - at);
        }
        SSD_UNROLL
        for (int i = 0; i < 4 * BATCH; ++i) {
            values[i] = values[i] * scale * factors[i];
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
