// The launches of a routed block: skinny products, whose results stay in scratch, and the sum over each token's slots.

#include "arch/ptx/barrier.cuh"
#include "arch/tiles.cuh"
#include "ops/skinny/kernels.h"
#include "ops/skinny_experts/kernels.h"
#include "runtime/cuda/chained.h"
#include "runtime/scratch.h"

namespace ssd::cuda {
namespace {

constexpr int SUM_THREADS = 128;

__global__ void __launch_bounds__(SUM_THREADS)
    sum_slots_kernel(const float * rows, float * out, int n_used, int n_column) {
    ptx::release_next_launch();
    ptx::await_previous_launch();
    const int token = blockIdx.y, column = blockIdx.x * SUM_THREADS + threadIdx.x;
    if (column < n_column) {
        float sum = 0;
        for (int64_t row = token * n_used; row < (token + 1) * n_used; ++row) {
            sum += rows[row * n_column + column];
        }
        out[int64_t(token) * n_column + column] = sum;
    }
}

} // namespace

void run_skinny_experts(const skinny_experts::Problem & p, const skinny_experts::Plan & plan, void * scratch,
                        int ordinal, void * stream) {
    const auto in_scratch = [&](int64_t offset) { return reinterpret_cast<float *>(align_scratch(scratch) + offset); };
    const size_t last = p.stages.size() - 1;
    const bool needs_sum = p.is_block() && !plan.sums_in_product();
    const auto result_of = [&](size_t i) { return i < last || needs_sum ? in_scratch(plan.stages[i].result) : p.out; };
    const skinny::Fence fence{p.routing, p.router_weights, reinterpret_cast<int32_t *>(in_scratch(plan.ids)),
                              in_scratch(plan.router_weights)};
    const experts::Routing copied{fence.ids_copy, p.routing.n_used, p.routing.n_token, p.routing.n_used,
                                  p.routing.n_expert};
    for (size_t i = 0; i <= last; ++i) {
        const experts::Matrices & m = p.stages[i];
        const skinny_experts::Plan::Stage & stage = plan.stages[i];
        const bool is_down = p.is_block() && i == last;
        const Activations rows = is_down ? hidden_of(p, result_of(0), result_of(1)) : p.input;
        const skinny::Product product = skinny_experts::product_of(m, result_of(i));
        const skinny::Fence own_fence = i == 0 ? fence : skinny::Fence{};
        skinny::Routed routed{i == 0 ? p.routing : copied,
                              p.routing.n_assignment() / rows.n_token,
                              m.expert_bytes,
                              m.scales,
                              m.biases,
                              is_down ? fence.weights_copy : nullptr,
                              m.bias_stride,
                              is_down && !needs_sum ? p.routing.n_used : 1};
        if (stage.matvec) {
            multiply_vectors(rows, product, routed, *stage.matvec, own_fence, ordinal, stream);
            continue;
        }
        if (i == 0 || is_down) {
            encode_skinny(rows, stage.product, own_fence, scratch, ordinal, stream);
        }
        routed.routing = p.routing; // the copy may not be written yet
        multiply_skinny(rows, product, routed, stage.product, scratch, ordinal, stream);
        routed.routing = copied;
        finish_skinny(product, routed, stage.product, scratch, ordinal, stream);
    }
    if (needs_sum) {
        const OnDevice device(ordinal);
        const int n_column = p.stages[last].n_row;
        const Grid config = chained(plan.stages[last].product.link,
                                    dim3(ceil_div(n_column, SUM_THREADS), p.routing.n_token), SUM_THREADS, 0, stream);
        config.run(sum_slots_kernel, result_of(last), p.out, p.routing.n_used, n_column);
    }
}

} // namespace ssd::cuda
