// A router in two launches, all in F32: the logits, and then each token's choice.

#include "arch/activations.cuh"
#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "matmul/cuda/choice.cuh"
#include "ops/moe/router/kernels.h"
#include "runtime/cuda/chained.h"
#include "runtime/scratch.h"

namespace ssd::router {
namespace {

using namespace cuda;

constexpr int LOGIT_WARPS = 8, SECTOR_FLOATS = 8;

SSD_DEVICE float dot(const Quad & a, const Quad & b) {
    return fmaf(a[0], b[0], a[1] * b[1]) + fmaf(a[2], b[2], a[3] * b[3]);
}

// A block has N experts and N tokens. A norm's divisor is applied to the sums, so no block waits for it.
template <int N> __global__ void __launch_bounds__(LOGIT_WARPS * WARP) logits_kernel(const Problem p, float * logits) {
    __shared__ float of_warps[LOGIT_WARPS][N][N + 1];
    const Activations & a = p.activations;
    const int first_expert = blockIdx.x * N, first_token = blockIdx.y * N;
    const auto weights_of = [&](int e) {
        return p.weights + int64_t(lesser(first_expert + e, p.n_expert - 1)) * a.n_column;
    };
    ptx::release_next_launch();
    if (first_expert >= p.n_expert) {
        return ptx::await_previous_launch();
    }
    for (int i = threadIdx.x * SECTOR_FLOATS; i < N * a.n_column; i += blockDim.x * SECTOR_FLOATS) {
        ptx::prefetch(weights_of(i / a.n_column) + i % a.n_column);
    }
    if (p.normed && blockIdx.x == 0 && threadIdx.x == 0) {
        ptx::prefetch_bulk(a.factor, 4 * a.n_column);
    }
    if (p.choice_bias && threadIdx.x == 0) {
        ptx::prefetch(p.choice_bias + first_expert);
    }
    ptx::await_previous_launch();

    float sums[N][N + 1] = {};         // for each token its products, and last its squares
    const auto add = [&](int wanted) { // with no branch, so that several wait for memory at once
        const int column = lesser(wanted, a.n_column - 4);
        const Quad factor = p.normed ? Quad::at(a.factor + column) : Quad{{1, 1, 1, 1}};
        Quad weights[N];
        SSD_UNROLL
        for (int e = 0; e < N; ++e) {
            weights[e] = Quad::at(weights_of(e) + column);
        }
        SSD_UNROLL
        for (int t = 0; t < N; ++t) {
            const float * const row = a.data + lesser(first_token + t, a.n_token - 1) * a.stride;
            const Quad x = column == wanted ? Quad::at(row + column) : Quad{};
            const Quad weighed{{x[0] * factor[0], x[1] * factor[1], x[2] * factor[2], x[3] * factor[3]}};
            SSD_UNROLL
            for (int e = 0; e < N; ++e) {
                sums[t][e] += dot(weighed, weights[e]);
            }
            sums[t][N] += dot(x, x);
        }
    };
    constexpr int BATCH = N == 1 ? 4 : 2, STRIDE = 4 * LOGIT_WARPS * WARP;
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < a.n_column; first += BATCH * STRIDE) {
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            add(first + i * STRIDE);
        }
    }
    SSD_UNROLL
    for (int i = 0; i < N * (N + 1); ++i) {
        if (const float sum = warp_sum(sums[i / (N + 1)][i % (N + 1)]); lane() == 0) {
            of_warps[threadIdx.x / WARP][i / (N + 1)][i % (N + 1)] = sum;
        }
    }
    __syncthreads();

    const int t = threadIdx.x / N, e = threadIdx.x % N, expert = first_expert + e;
    if (t < N && first_token + t < a.n_token && expert < p.n_expert) {
        float product = 0, squares = 0;
        for (int w = 0; w < LOGIT_WARPS; ++w) {
            product += of_warps[w][t][e];
            squares += of_warps[w][t][N];
        }
        const float scale = p.normed ? inverse_rms(squares, a.n_column, a.epsilon) : 1;
        float * const row = logits + (first_token + t) * (p.n_expert + 1);
        row[expert] = fmaf(product, scale, p.logit_bias ? p.logit_bias[expert] : 0);
        if (expert == 0) {
            row[p.n_expert] = scale;
        }
    }
}

// A thread has an expert, and finds its place by counting the better ones.
SSD_DEVICE void choose(const Problem & p, const float * logits, int token) {
    __shared__ float keys[MOST_EXPERTS], chosen[MOST_EXPERTS];
    const int own = threadIdx.x, expert = lesser(own, p.n_expert - 1);
    const float logit = logits[expert], bias = p.choice_bias ? p.choice_bias[expert] : 0;
    chosen[own] = logit; // for a softmax, until the scores take their place
    __syncthreads();
    const float score = score_of(p, logit, chosen, p.n_expert), key = matmul::key_of(score, bias);
    keys[own] = key;
    __syncthreads();
    if (own < p.n_expert) {
        int place = 0;
#pragma unroll 8
        for (int other = 0; other < p.n_expert; ++other) {
            place += (keys[other] > key) | ((keys[other] == key) & (other < own));
        }
        p.order[token * p.n_expert + place] = own;
        chosen[place] = score;
    }
    __syncthreads();

    const float weight = weight_of(p, chosen[expert], chosen, p.n_used);
    if (own < p.n_used) {
        p.out[token * p.n_used + own] = weight;
    }
}

// A token has a block for its choice, and then `norm_blocks` for its norm.
__global__ void __launch_bounds__(MOST_EXPERTS)
    choice_kernel(const Problem p, const float * all_logits, int norm_blocks) {
    ptx::release_next_launch();
    ptx::await_previous_launch();
    const Activations & a = p.activations;
    const int token = blockIdx.y, column = 4 * ((blockIdx.x - 1) * blockDim.x + threadIdx.x);
    const float * const logits = all_logits + token * (p.n_expert + 1);
    if (blockIdx.x == 0) {
        choose(p, logits, token);
    } else if (blockIdx.x <= norm_blocks && column < a.n_column) {
        const Quad x = Quad::at(a.data + token * a.stride + column), weights = Quad::at(a.factor + column);
        normed(x, logits[p.n_expert], weights).store(p.normed + token * a.n_column + column);
    }
}

} // namespace

void find_logits(const Problem & p, const Plan & plan, float * logits, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const dim3 blocks(ceil_div(p.n_expert, plan.tile), ceil_div(p.activations.n_token, plan.tile));
    chained(plan.first, blocks, LOGIT_WARPS * WARP, 0, stream)
        .run(plan.tile == 1 ? logits_kernel<1> : logits_kernel<WIDE_TILE>, p, logits);
}

void route(const Problem & p, const Plan & plan, void * scratch, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const Activations & a = p.activations;
    float * const logits = reinterpret_cast<float *>(align_scratch(scratch));
    find_logits(p, plan, logits, ordinal, stream);
    chained(plan.second, dim3(1 + plan.norm_blocks, a.n_token), plan.choice_threads, 0, stream)
        .run(choice_kernel, p, logits, plan.norm_blocks);
}

} // namespace ssd::router
