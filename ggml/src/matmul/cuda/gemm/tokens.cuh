// One token's activations in a block's registers, with their function applied.

#pragma once

#include "arch/activations.cuh"
#include "arch/reductions.cuh"
#include "arch/rows.cuh"
#include "matmul/cuda/gemm/operands.cuh"

namespace ssd::matmul::gemm {

constexpr int MAX_TOKEN_THREADS = 1024;
static_assert(NORM_SEGMENT == 4 * WARP);

struct TokenBlock {
    explicit TokenBlock(int n_column)
        : n_quad(n_column <= 6144 ? 4 : 8), n_thread(round_up(ceil_div(n_column, 4 * n_quad), WARP)) {}

    int n_quad, n_thread; // the first for each thread
};

SSD_DEVICE int column_of(int i) { return int(i * blockDim.x + threadIdx.x) * 4; }

template <int N> SSD_DEVICE void load_row(Quad (&values)[N], const float * row, int n_column) {
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        values[i] = column_of(i) < n_column ? Quad::at(row + column_of(i)) : Quad{};
    }
}

// Each loop is free of branches, so that its shuffles or loads overlap.
template <int N> SSD_DEVICE void normalise(Quad (&values)[N], const Activations & a) {
    __shared__ float of_segment[MAX_COLUMNS / NORM_SEGMENT], of_group[MAX_COLUMNS / NORM_SEGMENT];
    float squares[N];
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const Quad & v = values[i];
        squares[i] = warp_sum((v[0] * v[0] + v[1] * v[1]) + (v[2] * v[2] + v[3] * v[3]));
    }
    SSD_UNROLL
    for (int i = 0; i < N && lane() == 0; ++i) {
        of_segment[column_of(i) / NORM_SEGMENT] = squares[i];
    }
    __syncthreads();
    const int n_segment = ceil_div(a.norm_length, NORM_SEGMENT);
    for (int first = threadIdx.x / WARP * n_segment; first * NORM_SEGMENT < a.n_column;
         first += blockDim.x / WARP * n_segment) {
        float sum = 0;
        for (int s = lane(); s < n_segment; s += WARP) {
            sum += of_segment[first + s];
        }
        const float scale = rsqrtf(warp_sum(sum) / float(a.norm_length) + a.epsilon);
        for (int s = lane(); s < n_segment; s += WARP) {
            of_group[first + s] = scale;
        }
    }
    __syncthreads();
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const int column = lesser(column_of(i), a.n_column - 4);
        const Quad weights = Quad::at(a.factor + column);
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            values[i].v[j] = column == column_of(i) ? values[i][j] * of_group[column / NORM_SEGMENT] * weights[j] : 0;
        }
    }
}

template <int N> SSD_DEVICE void apply_function(Quad (&values)[N], const Activations & a, int token) {
    if (a.prologue == Prologue::NORM) {
        normalise(values, a);
    } else if (a.prologue == Prologue::SQUARED_RELU) {
        SSD_UNROLL
        for (int i = 0; i < 4 * N; ++i) {
            float & v = values[i / 4].v[i % 4];
            v = v > 0 ? v * v : 0;
        }
    } else if (a.prologue == Prologue::SWIGLU) {
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            const Quad factor =
                column_of(i) < a.n_column ? Quad::at(a.factor + token * a.factor_stride + column_of(i)) : Quad{};
            SSD_UNROLL
            for (int j = 0; j < 4; ++j) {
                values[i].v[j] = silu(values[i][j]) * factor[j];
            }
        }
    }
}

template <class Pair> SSD_DEVICE uint32_t bits_of(Pair pair) { return reinterpret_cast<const uint32_t &>(pair); }

// Columns past the last are zero. Returns the token's largest magnitude.
template <int N> SSD_DEVICE float load_token(Quad (&values)[N], const Activations & a, int token) {
    load_row(values, a.data + token * a.stride, a.n_column);
    apply_function(values, a, token);
    float largest = 0;
    SSD_UNROLL
    for (int i = 0; i < 4 * N; ++i) {
        largest = fmaxf(largest, fabsf(values[i / 4][i % 4]));
    }
    return over_block<warp_max>(largest);
}

} // namespace ssd::matmul::gemm
