// operands = round(prologue(activations) / scale), with a scale for each token.
//
// A block takes one token and holds it in registers. A prompt's threads have every blockDim.x-th quad of columns. Those
// of split-K have the 16 columns of one product, which they write as one piece.

#include "arch/ptx/barrier.cuh"
#include "arch/reductions.cuh"
#include "matmul/cuda/int8_operands.cuh"
#include "matmul/cuda/operands.cuh"
#include "matmul/cuda/prologue.cuh"
#include "matmul/cuda/routing.cuh"
#include "matmul/cuda/slab.h"
#include "weights/fp8.cuh"

namespace ssd::matmul {
namespace {

constexpr int MOST_THREADS = 1024;
static_assert(STEP == 4 * WARP && NORM_SEGMENT == 4 * WARP);

SSD_DEVICE Quad values_at(const Activations & a, int token, int column) {
    return column < a.n_column ? Quad::at(a.data + token * a.stride + column) : Quad{};
}

SSD_DEVICE Quad factors_at(const Activations & a, int token, int column, bool wanted) {
    return column < a.n_column && wanted ? Quad::at(a.factor + token * a.factor_stride + column) : Quad{};
}

// Each loop is free of branches, so that its shuffles or loads overlap.
template <int N> SSD_DEVICE void divide_by_rms(Quad (&values)[N], const Activations & a) {
    __shared__ float of_segment[MAX_COLUMNS / NORM_SEGMENT], of_group[MAX_COLUMNS / NORM_SEGMENT];
    float squares[N];
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const Quad & v = values[i];
        squares[i] = warp_sum((v[0] * v[0] + v[1] * v[1]) + (v[2] * v[2] + v[3] * v[3]));
    }
    SSD_UNROLL
    for (int i = 0; i < N && lane() == 0; ++i) {
        of_segment[quad_column(i) / NORM_SEGMENT] = squares[i];
    }
    __syncthreads();
    const int n_segment = ceil_div(a.norm_length, NORM_SEGMENT);
    for (int first = threadIdx.x / WARP * n_segment; first * NORM_SEGMENT < a.n_column;
         first += blockDim.x / WARP * n_segment) {
        float sum = 0;
        for (int s = lane(); s < n_segment; s += WARP) {
            sum += of_segment[first + s];
        }
        const float scale = inverse_rms(warp_sum(sum), a.norm_length, a.epsilon);
        for (int s = lane(); s < n_segment; s += WARP) {
            of_group[first + s] = scale;
        }
    }
    __syncthreads();
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const float scale = of_group[lesser(quad_column(i), a.n_column - 4) / NORM_SEGMENT];
        values[i] = make_quad([&](int j) { return values[i][j] * (quad_column(i) < a.n_column ? scale : 0); });
    }
}

template <int N> SSD_DEVICE void write_gate_logit(const Quad (&values)[N], const Activations & a, int token) {
    float sum = 0;
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const Quad &x = values[i], w = quad_column(i) < a.n_column ? Quad::at(a.gate_weights + quad_column(i)) : Quad{};
        sum += fmaf(x[0], w[0], x[1] * w[1]) + fmaf(x[2], w[2], x[3] * w[3]);
    }
    if (const float logit = over_block<warp_sum>(sum); threadIdx.x == 0) {
        a.gate_logits[token] = logit;
    }
}

template <int N> __global__ void __launch_bounds__(MOST_THREADS) encode_prompt_kernel(const gemm::Slab slab) {
    ptx::release_next_launch();
    ptx::await_previous_launch();
    const Activations & a = slab.activations;
    const gemm::Layout & l = slab.layout;
    // Last tokens first: they were written last, so they may still be in the L2 cache.
    const int token = gridDim.x - 1 - blockIdx.x;
    for (int i = threadIdx.x; token == 0 && i < l.n_processor * gemm::CONSUMER_WARPS; i += blockDim.x) {
        slab.at<int>(l.flags)[i] = 0;
    }

    Quad values[N];
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        values[i] = values_at(a, token, quad_column(i));
    }
    if (a.factor_stride > 0 && threadIdx.x == 0) { // a GLU's `up`, for which the registers have no room yet
        ptx::prefetch_bulk(a.factor + token * a.factor_stride, 4 * a.n_column);
    }
    with_prologue(a, [&](auto function) {
        if constexpr (function.IS_NORM) {
            divide_by_rms(values, a);
        }
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            values[i] = function(values[i], factors_at(a, token, quad_column(i), function.HAS_FACTOR));
        }
    });
    if (a.gate_weights) {
        write_gate_logit(values, a, token);
    }
    const float largest = over_block<warp_max>(largest_magnitude(values));

    float scale = Scale(largest).value() * (1 / F16_RANGE);
    if (slab.encoding == Encoding::FP8_ROWS) {
        scale = fp8_scale(largest);
    } else if (slab.encoding == Encoding::INT8_SPANS) {
        scale = int8::line_scale(largest);
    } else if (slab.encoding == Encoding::BF16_ROWS ||
               (slab.encoding == Encoding::F16_ROWS && needs_no_scale(largest))) {
        scale = 1;
    }
    if (threadIdx.x == 0) {
        slab.at<float>(l.token_scales)[token] = scale * gate_of_token(a, token);
    }

    const float factor = 1 / scale;
    const int n_step = ceil_div(a.n_column, STEP), q = lane() / 8;
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const Quad & v = values[i];
        const int64_t quad = (int64_t(token) * a.n_column + quad_column(i)) / 4;
        const auto f16 = [&](int j, int k) { return round_pair<GGML_SSD_F16>(v[j] * factor, v[k] * factor); };
        const auto bf16 = [&](int j, int k) { return round_pair<GGML_SSD_BF16>(v[j], v[k]); };
        if (slab.encoding == Encoding::F16_TILES) {
            if (const int step = quad_column(i) / STEP; step < n_step) { // a warp has one
                const int64_t offset = tiled_offset(token, step * gemm::STRIPS + lane() % 8, q % 2, n_step);
                store_in_strip(slab.at<char>(l.activations) + offset + q / 2 * 8, f16(0, 2), f16(1, 3), q, 8);
            }
        } else if (slab.encoding == Encoding::INT8_SPANS) {
            if (quad_column(i) / STEP < n_step) {
                int8::Operands{slab.at<char>(l.activations), l.slab_tokens, a.n_column}.store(v, factor, token,
                                                                                              quad_column(i));
            }
        } else if (quad_column(i) >= a.n_column) {
            continue;
        } else if (slab.encoding == Encoding::FP8_ROWS) {
            slab.at<uint32_t>(l.activations)[quad] = to_fp8(v, factor);
        } else {
            slab.at<uint2>(l.activations)[quad] =
                slab.encoding == Encoding::BF16_ROWS ? uint2{bf16(0, 1), bf16(2, 3)} : uint2{f16(0, 1), f16(2, 3)};
        }
    }
}

// A thread takes N products. A norm's divisor goes into the token's scale.
template <int N>
__global__ void __launch_bounds__(MOST_THREADS) encode_steps_kernel(const __grid_constant__ Job<split_k::Layout> job) {
    __shared__ float2 of_warps[WARP];
    const Activations & a = job.activations;
    const split_k::Layout & l = job.layout;
    if (job.snapshot.is_due) {
        ptx::await_previous_launch();
    }
    ptx::release_next_launch();
    prefetch_norm(a);
    ptx::await_previous_launch();

    const int token = blockIdx.x;
    const auto product_of = [](int i) -> int { return i / 4 * blockDim.x + threadIdx.x; };
    Quad values[4 * N], factors[4 * N];
    SSD_UNROLL
    for (int i = 0; i < 4 * N; ++i) {
        const int column = product_of(i) / STEP_PRODUCTS * STEP + i % 4 * QUARTER + product_of(i) % STEP_PRODUCTS * 4;
        values[i] = values_at(a, token, column);
        factors[i] = factors_at(a, token, column, a.factor);
    }
    float squares = 0;
    with_prologue(a, [&](auto function) {
        SSD_UNROLL
        for (int i = 0; i < 4 * N; ++i) {
            squares = function.IS_NORM ? add_squares(squares, values[i]) : 0;
            values[i] = function(values[i], factors[i]);
        }
    });
    if (const float2 own{warp_sum(squares), warp_max(largest_magnitude(values))}; lane() == 0) {
        of_warps[threadIdx.x / WARP] = own;
    }
    __syncthreads();
    const float2 each = lane() < blockDim.x / WARP ? of_warps[lane()] : float2{};
    squares = warp_sum(each.x);
    const Scale scale(warp_max(each.y));

    const float factor = scale.inverse() * F16_RANGE;
    uint4 * const row = job.at<uint4>(l.activations) + token * l.n_step * 2 * STEP_PRODUCTS;
    SSD_UNROLL
    for (int i = 0; i < 4 * N; i += 4) {
        SSD_UNROLL
        for (int h = 0; h < 2 && product_of(i) < l.n_step * STEP_PRODUCTS; ++h) {
            const auto pair = [&](int q) {
                return round_pair<GGML_SSD_F16>(values[i + q][2 * h] * factor, values[i + q][2 * h + 1] * factor);
            };
            row[2 * product_of(i) + h] = {pair(0), pair(1), pair(2), pair(3)};
        }
    }
    if (threadIdx.x == 0) {
        const float divisor = a.prologue == Prologue::NORM ? inverse_rms(squares, a.n_column, a.epsilon) : 1;
        job.at<float>(l.token_scales)[token] = scale.value() * (1 / F16_RANGE) * divisor * gate_of_token(a, token);
    }
    for (int i = token * blockDim.x + threadIdx.x; job.snapshot.is_due && i < job.routing.n_assignment();
         i += gridDim.x * blockDim.x) {
        take_snapshot(job, i);
    }
}

} // namespace

void gemm::encode(const Slab & slab) {
    const int n_column = slab.activations.n_column, n_quad = n_column <= 6144 ? 4 : 8; // for each thread
    slab.grid(slab.activations.n_token, round_up(ceil_div(n_column, 4 * n_quad), WARP))
        .run(n_quad == 4 ? encode_prompt_kernel<4> : encode_prompt_kernel<8>, slab);
}

void encode(const Job<split_k::Layout> & job) {
    const int n_product = job.layout.n_step * STEP_PRODUCTS, each = ceil_div(n_product, MOST_THREADS);
    job.grid(job.activations.n_token, round_up(ceil_div(n_product, each), WARP))
        .run(each == 1 ? encode_steps_kernel<1> : encode_steps_kernel<2>, job);
}

} // namespace ssd::matmul
