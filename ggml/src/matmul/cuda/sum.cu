// Adds up each token's experts, in the order of its slots. A thread takes four columns.

#include "arch/ptx/barrier.cuh"
#include "arch/tiles.cuh"
#include "matmul/cuda/loops.h"

namespace ssd::matmul {
namespace {

using namespace cuda;

constexpr int THREADS = 256, BATCH = 8; // rows that are loaded at once

template <bool BF16> SSD_DEVICE Quad load_quad(const void * rows, int64_t index) {
    if constexpr (BF16) {
        const uint2 pairs = static_cast<const uint2 *>(rows)[index];
        const float2 low = from_bf16(pairs.x), high = from_bf16(pairs.y);
        return {{low.x, low.y, high.x, high.y}};
    } else {
        return static_cast<const Quad *>(rows)[index];
    }
}

template <bool BF16, bool WEIGHS = true>
__global__ void __launch_bounds__(THREADS) sum_kernel(const void * all_rows, const float * router_weights, float * out,
                                                      int n_column, int n_used, int blocks_per_token) {
    ptx::release_next_launch();
    ptx::await_previous_launch();
    const int64_t token = blockIdx.x / blocks_per_token;
    const int quad = blockIdx.x % blocks_per_token * blockDim.x + threadIdx.x, row_quads = n_column / 4;
    if (quad >= row_quads) {
        return;
    }
    Quad sum{};
    for (int first = 0; first < n_used; first += BATCH) {
        Quad rows[BATCH] = {};
        float weights[BATCH] = {};
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            if (const int64_t assignment = token * n_used + first + i; first + i < n_used) {
                rows[i] = load_quad<BF16>(all_rows, assignment * row_quads + quad);
                weights[i] = WEIGHS ? router_weights[assignment] : 1;
            }
        }
        SSD_UNROLL
        for (int i = 0; i < 4 * BATCH; ++i) {
            sum.v[i % 4] = fmaf(rows[i / 4][i % 4], weights[i / 4], sum[i % 4]);
        }
    }
    sum.store(out + (token * row_quads + quad) * 4);
}

} // namespace

void add_up_experts(const Problem & p, const float * router_weights, Grid grid) {
    const int n_column = p.weights.n_row, blocks_per_token = ceil_div(n_column / 4, THREADS);
    grid.blocks = p.routing.n_token * blocks_per_token;
    grid.n_thread = round_up(ceil_div(n_column / 4, blocks_per_token), WARP);
    grid.run(!router_weights                     ? sum_kernel<false, false>
             : p.epilogue.output == Output::BF16 ? sum_kernel<true>
                                                 : sum_kernel<false>,
             p.epilogue.raw, router_weights, p.epilogue.out, n_column, p.routing.n_used, blocks_per_token);
}

} // namespace ssd::matmul
