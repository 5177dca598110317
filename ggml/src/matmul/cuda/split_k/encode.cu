// A block takes one token: it applies the function, finds a scale, and writes the result as the tensor cores' right
// operand. A norm's divisor goes into the scale.

#include "arch/activations.cuh"
#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/reductions.cuh"
#include "arch/scales.cuh"
#include "matmul/cuda/split_k/tokens.cuh"
#include "runtime/cuda/chained.h"

namespace ssd::matmul::split_k {
namespace {

constexpr int MOST_THREADS = 1024;

// The k-th product of a step has the k-th four columns of each quarter. A thread takes N such *operands*.
constexpr int OPERAND_COLUMNS = 16, STEP_OPERANDS = STEP / OPERAND_COLUMNS;

SSD_DEVICE int operand_of(int i) { return i / 4 * blockDim.x + threadIdx.x; }
SSD_DEVICE int column_of(int i) {
    return operand_of(i) / STEP_OPERANDS * STEP + i % 4 * 32 + operand_of(i) % STEP_OPERANDS * 4;
}

// Columns past the last are zero. Returns the sum of the squares before the function.
template <int N> SSD_DEVICE float load_token(Quad (&values)[4 * N], const Activations & a, int token) {
    const bool has_factors = a.prologue == Prologue::NORM || a.prologue == Prologue::SWIGLU;
    Quad factors[4 * N];
    SSD_UNROLL
    for (int i = 0; i < 4 * N; ++i) {
        const bool exists = column_of(i) < a.n_column;
        values[i] = exists ? Quad::at(a.data + token * a.stride + column_of(i)) : Quad{};
        factors[i] =
            exists && has_factors ? Quad::at(a.factor + token * a.factor_stride + column_of(i)) : Quad{{1, 1, 1, 1}};
    }
    float squares = 0;
    const auto apply = [&](auto function) {
        SSD_UNROLL
        for (int i = 0; i < OPERAND_COLUMNS * N; ++i) {
            values[i / 4].v[i % 4] = function(values[i / 4][i % 4]) * factors[i / 4][i % 4];
        }
    };
    if (a.prologue == Prologue::SWIGLU) {
        apply([](float x) { return silu(x); });
    } else if (a.prologue == Prologue::SQUARED_RELU) {
        apply([](float x) { return x > 0 ? x * x : 0; });
    } else {
        apply([&](float x) { return squares = fmaf(x, x, squares), x; });
    }
    return squares;
}

template <int N> __global__ void __launch_bounds__(MOST_THREADS) encode_kernel(const __grid_constant__ Job job) {
    const Activations & a = job.activations;
    const Layout & l = job.layout;
    __shared__ float2 of_warps[WARP];
    if (job.snapshot.is_due) {
        ptx::await_previous_launch();
    }
    ptx::release_next_launch();
    if (a.prologue == Prologue::NORM && blockIdx.x == 0 && threadIdx.x == 0) {
        ptx::prefetch_bulk(a.factor, 4 * a.n_column);
    }
    ptx::await_previous_launch();
    const int token = blockIdx.x;
    Quad values[4 * N];
    float squares = load_token<N>(values, a, token), largest = 0;
    SSD_UNROLL
    for (int i = 0; i < OPERAND_COLUMNS * N; ++i) {
        largest = fmaxf(largest, fabsf(values[i / 4][i % 4]));
    }
    if (const float2 own{warp_sum(squares), warp_max(largest)}; lane() == 0) {
        of_warps[threadIdx.x / WARP] = own;
    }
    __syncthreads();
    const float2 each = lane() < blockDim.x / WARP ? of_warps[lane()] : float2{};
    squares = warp_sum(each.x);
    const Scale scale(warp_max(each.y));

    const float factor = scale.inverse() * F16_RANGE;
    uint4 * const row = reinterpret_cast<uint4 *>(job.scratch + l.activations) + token * l.n_step * 2 * STEP_OPERANDS;
    SSD_UNROLL
    for (int i = 0; i < 4 * N; i += 4) {
        SSD_UNROLL
        for (int half = 0; half < 2 && operand_of(i) < l.n_step * STEP_OPERANDS; ++half) {
            const auto pair = [&](int quarter) {
                const Quad & v = values[i + quarter];
                const __half2 rounded = __floats2half2_rn(v[2 * half] * factor, v[2 * half + 1] * factor);
                return reinterpret_cast<const uint32_t &>(rounded);
            };
            row[2 * operand_of(i) + half] = {pair(0), pair(1), pair(2), pair(3)};
        }
    }
    if (threadIdx.x == 0) {
        const float divisor = a.prologue == Prologue::NORM ? rsqrtf(squares / float(a.n_column) + a.epsilon) : 1;
        reinterpret_cast<float *>(job.scratch + l.token_scales)[token] = scale.value() * (1 / F16_RANGE) * divisor;
    }
    for (int i = token * blockDim.x + threadIdx.x; job.snapshot.is_due && i < job.routing.n_assignment();
         i += gridDim.x * blockDim.x) {
        take_snapshot(job, i);
    }
}

} // namespace

void encode(const Job & job, void * stream) {
    const Layout & l = job.layout;
    const int n_operand = l.n_step * STEP_OPERANDS, each = ceil_div(n_operand, MOST_THREADS);
    chained(l.link, job.activations.n_token, round_up(ceil_div(n_operand, each), WARP), 0, stream)
        .run(each == 1 ? encode_kernel<1> : encode_kernel<2>, job);
}

} // namespace ssd::matmul::split_k
