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

constexpr int LOGIT_WARPS = 8;

SSD_DEVICE float dot(const Quad & a, const Quad & b) {
    return fmaf(a[0], b[0], a[1] * b[1]) + fmaf(a[2], b[2], a[3] * b[3]);
}

SSD_DEVICE Quad quad_if(const float * from, bool exists) { return exists ? Quad::at(from) : Quad{}; }

// With a norm's weights in them. The norm's divisor is applied to the sums, so no block waits for it.
SSD_DEVICE Quad weights_at(const Problem & p, int expert, int column) {
    const Activations & a = p.activations;
    const bool exists = column < a.n_column;
    const Quad weights = quad_if(p.weights + int64_t(expert) * a.n_column + column, exists);
    return p.normed ? normed(weights, 1, quad_if(a.factor + column, exists)) : weights;
}

// A block has one expert and one token.
__global__ void __launch_bounds__(LOGIT_WARPS * WARP) rows_kernel(const Problem p, float * logits) {
    constexpr int BATCH = 4, STRIDE = 4 * LOGIT_WARPS * WARP;
    __shared__ float of_warps[2][LOGIT_WARPS];
    const Activations & a = p.activations;
    const int expert = blockIdx.x, token = blockIdx.y;
    ptx::release_next_launch();
    if (expert >= p.n_expert) {
        return ptx::await_previous_launch();
    }
    float sums[2] = {}; // the product, and the squares
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < round_up(a.n_column, STRIDE); first += BATCH * STRIDE) {
        Quad weights[BATCH];
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            weights[i] = weights_at(p, expert, first + i * STRIDE);
        }
        ptx::await_previous_launch();
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            const Quad x = quad_if(a.data + token * a.stride + first + i * STRIDE, first + i * STRIDE < a.n_column);
            sums[0] += dot(x, weights[i]);
            sums[1] += dot(x, x);
        }
    }
    SSD_UNROLL
    for (int i = 0; i < 2; ++i) {
        of_warps[i][threadIdx.x / WARP] = warp_sum(sums[i]);
    }
    __syncthreads();
    if (threadIdx.x < 1 + (expert == 0)) {
        float sum = 0;
        for (const float part : of_warps[threadIdx.x]) {
            sum += part;
        }
        logits[token * (p.n_expert + 1) + (threadIdx.x ? p.n_expert : expert)] = sum;
    }
}

// A lane has an expert, and a warp some of the slice's columns. The weights are in registers before the tokens come.
__global__ void __launch_bounds__(LOGIT_WARPS * WARP) slices_kernel(const Problem p, float * logits, int n_slice) {
    constexpr int QUADS = SLICE_COLUMNS / 4 / LOGIT_WARPS, WARP_TOKENS = SLICE_TOKENS / LOGIT_WARPS;
    static_assert(SLICE_COLUMNS == 4 * WARP && SLICE_EXPERTS == WARP);
    __shared__ Quad tokens[SLICE_TOKENS][WARP];
    __shared__ float of_warps[SLICE_TOKENS][LOGIT_WARPS][WARP];
    const Activations & a = p.activations;
    const int slice = blockIdx.x % n_slice, first_expert = blockIdx.x / n_slice * SLICE_EXPERTS,
              own = threadIdx.x / WARP;
    const int first_token = blockIdx.y * SLICE_TOKENS, n_token = lesser(a.n_token - first_token, int(SLICE_TOKENS));
    const int expert = first_expert + lane(), column = slice * SLICE_COLUMNS + 4 * lane();
    ptx::release_next_launch();
    if (first_expert >= p.n_expert) {
        return ptx::await_previous_launch();
    }
    Quad weights[QUADS], x[WARP_TOKENS];
    SSD_UNROLL
    for (int i = 0; i < QUADS; ++i) {
        weights[i] = weights_at(p, lesser(expert, p.n_expert - 1), slice * SLICE_COLUMNS + 4 * (own * QUADS + i));
    }
    ptx::await_previous_launch();
    SSD_UNROLL
    for (int i = 0; i < WARP_TOKENS; ++i) {
        const int token = own + i * LOGIT_WARPS;
        tokens[token][lane()] = x[i] =
            quad_if(a.data + (first_token + token) * a.stride + column, token < n_token && column < a.n_column);
    }
    __syncthreads();
#pragma unroll 2
    for (int token = 0; token < round_up(n_token, 2); ++token) {
        float sum = 0;
        SSD_UNROLL
        for (int i = 0; i < 4 * QUADS; ++i) {
            sum = fmaf(tokens[token][own * QUADS + i / 4][i % 4], weights[i / 4][i % 4], sum);
        }
        of_warps[token][own][lane()] = sum;
    }
    __syncthreads();
    SSD_UNROLL
    for (int i = 0; i < WARP_TOKENS; ++i) {
        const int token = own + i * LOGIT_WARPS;
        float * const row = logits + ((first_token + token) * n_slice + slice) * (p.n_expert + 1);
        const float squares = warp_sum(dot(x[i], x[i]));
        float sum = 0;
        for (const auto & of_warp : of_warps[token]) {
            sum += of_warp[lane()];
        }
        ptx::store_word(row + expert, __float_as_uint(sum), token < n_token && expert < p.n_expert);
        ptx::store_word(row + p.n_expert, __float_as_uint(squares), token < n_token && expert == 0);
    }
}

// A token's row of the first launch's results, added up over its slices.
class Logits {
  public:
    SSD_DEVICE Logits(const Problem & p, const float * all, int n_slice)
        : p(p), n_slice(n_slice), pitch(p.n_expert + 1), slices(all + blockIdx.y * n_slice * pitch) {}

    // For a whole warp: what the norm multiplies by.
    SSD_DEVICE float scale() const { return scale_from(squares_from(lane())); }

    // For a whole warp.
    SSD_DEVICE float of(int expert) const {
        constexpr int BATCH = 24; // whose loads are in flight at once
        const float squares = squares_from(lane());
        float sum = 0;
#pragma unroll 1
        for (int first = 0; first < n_slice; first += BATCH) {
            float terms[BATCH];
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                terms[i] =
                    __uint_as_float(ptx::load_word(slices + ((first + i) * pitch + expert), first + i < n_slice));
            }
            SSD_UNROLL
            for (int i = 0; i < BATCH; i += 2) {
                sum += terms[i] + terms[i + 1];
            }
        }
        return sum * scale_from(squares);
    }

  private:
    SSD_DEVICE float squares_from(int slice) const {
        return slice < n_slice ? __ldcg(slices + slice * pitch + p.n_expert) : 0;
    }

    SSD_DEVICE float scale_from(float squares) const {
#pragma unroll 1
        for (int slice = lane() + WARP; slice < n_slice; slice += WARP) {
            squares += squares_from(slice);
        }
        return p.normed ? inverse_rms(warp_sum(squares), p.activations.n_column, p.activations.epsilon) : 1;
    }

    const Problem & p;
    int n_slice, pitch;
    const float * slices;
};

// For a whole block: how many of its threads have a greater key, or the same and come first. No key is 0. Each warp
// sorts its own, and then a thread searches those of the first `n_warp`.
SSD_DEVICE int place_of(uint32_t key, int n_warp) {
    constexpr int BATCH = 4;
    __shared__ uint32_t sorted[MOST_EXPERTS];
    const int own = threadIdx.x / WARP;
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < WARP; ++other) {
        place += __shfl_sync(ALL_LANES, key, other) > key - (other < lane());
    }
    sorted[own * WARP + place] = key;
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < n_warp; first += BATCH) {
        SSD_UNROLL
        for (int warp = first; warp < first + BATCH; ++warp) {
            const uint32_t * const keys = sorted + warp * WARP;
            const uint32_t least = warp == own || warp >= n_warp ? ~0u : key - (warp < own);
            int count = 0;
            SSD_UNROLL
            for (int step = WARP / 2; step > 0; step /= 2) {
                count += keys[count + step - 1] > least ? step : 0;
            }
            place += count + (keys[count] > least);
        }
    }
    return place;
}

// A thread has an expert. Those past the last come last.
SSD_DEVICE void choose(const Problem & p, const Logits & sums, int token) {
    __shared__ float logits[MOST_EXPERTS], chosen[MOST_EXPERTS];
    const int own = threadIdx.x, expert = lesser(own, p.n_expert - 1);
    const float logit_bias = p.logit_bias ? p.logit_bias[expert] : 0, bias = p.choice_bias ? p.choice_bias[expert] : 0;
    const bool is_softmax = p.gating == Gating::SOFTMAX,
               defers = is_softmax && !p.choice_bias; // as it changes no place
    ptx::await_previous_launch();
    float score = logits[own] = score_unless_softmax(p, sums.of(expert) + logit_bias);
    if (is_softmax && !defers) {
        __syncthreads();
        score = matmul::softmax(score, logits, p.n_expert);
    }
    const uint32_t bits = __float_as_uint(own < p.n_expert ? matmul::key_of(score, bias) : -INFINITY);
    const int place = place_of(bits >> 31 ? ~bits : bits | 1u << 31, ceil_div(p.n_expert, WARP));
    if (own < p.n_expert) {
        p.order[token * p.n_expert + place] = own;
        chosen[place] = score;
    }
    __syncthreads();

    const bool weighs = own < round_up(p.n_used, WARP);
    if (weighs && defers) {
        chosen[own] = matmul::softmax(chosen[own], logits, p.n_expert);
    }
    __syncthreads();
    if (weighs) {
        const float weight = weight_of(p, chosen[lesser(own, p.n_used - 1)], chosen, p.n_used);
        ptx::store_word(p.out + token * p.n_used + own, __float_as_uint(weight), own < p.n_used);
    }
}

// A token has a block for its choice, and then `norm_blocks` for its norm. With the registers of two blocks an SM,
// ptxas would wait for each pair of slices before it loads the next.
__global__ void __launch_bounds__(MOST_EXPERTS, 1)
    choice_kernel(const __grid_constant__ Problem p, const float * all_logits, int n_slice, int norm_blocks) {
    ptx::release_next_launch();
    const Activations & a = p.activations;
    const Logits logits(p, all_logits, n_slice);
    const int token = blockIdx.y, column = 4 * ((blockIdx.x - 1) * blockDim.x + threadIdx.x);
    if (blockIdx.x == 0) {
        return choose(p, logits, token);
    }
    const bool exists = blockIdx.x <= norm_blocks && column < a.n_column;
    const Quad weights = quad_if(a.factor + column, exists);
    ptx::await_previous_launch();
    const Quad x = quad_if(a.data + token * a.stride + column, exists), result = normed(x, logits.scale(), weights);
    if (exists) {
        result.store(p.normed + token * a.n_column + column);
    }
}

} // namespace

void find_logits(const Problem & p, const Plan & plan, float * logits, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const int n_token = p.activations.n_token;
    const auto grid = [&](int x, int y) { return chained(plan.first, dim3(x, y), LOGIT_WARPS * WARP, 0, stream); };
    plan.is_sliced ? grid(plan.n_slice * ceil_div(p.n_expert, SLICE_EXPERTS), ceil_div(n_token, SLICE_TOKENS))
                         .run(slices_kernel, p, logits, plan.n_slice)
                   : grid(p.n_expert, n_token).run(rows_kernel, p, logits);
}

void route(const Problem & p, const Plan & plan, void * scratch, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    float * const logits = reinterpret_cast<float *>(align_scratch(scratch));
    find_logits(p, plan, logits, ordinal, stream);
    chained(plan.second, dim3(1 + plan.norm_blocks, p.activations.n_token), plan.choice_threads, 0, stream)
        .run(choice_kernel, p, logits, plan.n_slice, plan.norm_blocks);
}

} // namespace ssd::router
