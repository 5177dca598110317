// The recurrence over chunks. With S the state before a chunk, and W and M from solve.cuh:
//
//     R = beta (v - gamma S k)     out = gamma S q + R M^T     S = decay S + R W
//
// A consumer warp holds 16 value channels of S in registers, and needs no other. A block has 1, 2 or 4 of them, of one
// head. A producer warp fills a ring of stages with the operands and v. A last warp stores the next histories.

#include "ops/delta_net/chunked/cuda/consumer.cuh"
#include "ops/delta_net/chunked/cuda/engines.cuh"
#include "ops/delta_net/chunked/cuda/producer.cuh"

namespace ssd::delta_net::chunked {
namespace {

static_assert(MOST_WARPS == 4, "the consumers of wgmma are one warpgroup");

// The blocks of a sequence share its channels. The launch before has read the old histories.
[[maybe_unused]] SSD_DEVICE void store_histories(const Job & job, const Input & input, int n_head, const Share & own) {
    const HistoryStore & store = input.next_history;
    const int n_block = job.n_head * own.n_part;
    for (int channel = blockIdx.x % n_block * WARP + lane(); channel < n_head * HEAD_DIM; channel += n_block * WARP) {
        for (int window = 0; window < store.n_window; ++window) {
            if (const int slot = store.slot_of(window); slot >= 0 && slot < store.n_slot) {
                const int first = job.n_token - CONV_HISTORY - (store.n_window - 1 - window);
                const float * const from = input.at(own.seq, first, channel / HEAD_DIM) + channel % HEAD_DIM;
                store_history(store.data + slot * store.stride_slot + own.seq * store.stride_seq, channel,
                              {{0, from[0], from[input.stride_token], from[2 * input.stride_token]}});
            }
        }
    }
}

template <class Engine, bool GATES_CHANNELS, Values VALUES>
__global__ void __launch_bounds__((MOST_WARPS + 2) * WARP, 1)
    recur_kernel(const __grid_constant__ Job job, const __grid_constant__ Plan plan) {
    if constexpr (Engine::EXISTS) {
        if (threadIdx.x == 0) {
            ring_of(plan).init(WARP, plan.n_warp * WARP);
            ptx::proxy_fence_shared();
        }
        __syncthreads();
        ptx::await_previous_launch();
        const Share own(job, plan.n_warp);
        if (const int index = warp(); index < plan.n_warp) {
            consume<Engine, GATES_CHANNELS, VALUES>(job, plan, own, index);
        } else if (index == plan.n_warp) {
            produce<VALUES>(job, plan, own);
        } else if (VALUES == Values::CONVOLVED && job.first_chunk + job.n_chunk == job.chunks.count()) {
            store_histories(job, job.q, job.n_key_head, own);
            store_histories(job, job.k, job.n_key_head, own);
            store_histories(job, job.v, job.n_head, own);
        }
    }
}

template <class Engine> auto kernel_for(const Job & job) {
    if (job.gates_channels) {
        return job.convolves() ? recur_kernel<Engine, true, Values::CONVOLVED>
                               : recur_kernel<Engine, true, Values::F32>;
    }
    return job.convolves() ? recur_kernel<Engine, false, Values::CONVOLVED>
           : job.is_bf16   ? recur_kernel<Engine, false, Values::BF16>
                           : recur_kernel<Engine, false, Values::F32>;
}

} // namespace

void recur(const Job & job, const Plan & plan, cudaStream_t stream) {
    const dim3 blocks(job.n_seq * job.n_head * (HEAD_WARPS / plan.n_warp));
    Grid grid{blocks, (plan.n_warp + 1 + job.convolves()) * WARP, plan.shared_bytes, stream, plan.dependent_launch};
    grid.shares_sms = true;
    grid.run(plan.wgmma ? kernel_for<WgmmaEngine>(job) : kernel_for<MmaEngine>(job), job, plan);
}

} // namespace ssd::delta_net::chunked
