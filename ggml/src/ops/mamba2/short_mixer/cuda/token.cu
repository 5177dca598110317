// The mixer of one token a sequence. It reads what is settled before the launch before it has ended.
//
// A lone mixer has no commit. Each block stores its own channels' history, and the last of a group to have read the
// history of B and C stores that.

#include "ops/mamba2/short_mixer/cuda/recurrence.cuh"
#include "runtime/cuda/chained.h"

namespace ssd::short_mixer {
namespace {

// NULL where the host would drop it.
SSD_DEVICE float * next_history(const Job & m, int seq) {
    if (!m.is_lone()) {
        return m.histories + int64_t(seq) * m.history_size();
    }
    const HistoryStore & store = m.scan.next_history;
    const int slot = store.slot_of(0);
    return slot >= 0 && slot < store.n_slot ? store.data + slot * store.stride_slot : nullptr;
}

template <int D_STATE>
__global__ void __launch_bounds__(512, D_STATE > 128 ? 1 : 2) // 64 registers, so that three wide blocks fit an SM
    token_kernel(const __grid_constant__ Job m) {
    __shared__ __align__(16) float B_and_C[2 * D_STATE];
    __shared__ Quad windows[2 * D_STATE];
    ptx::release_next_launch();
    const Block block(m);
    const ScanProblem & p = m.scan;
    if (block.head >= p.n_head) {
        return ptx::await_previous_launch();
    }
    if (!m.is_settled) {
        ptx::await_previous_launch();
    }
    const int seq = block.seq, channel = block.first_channel + block.own + own_channel();
    const int64_t in_row = int64_t(block.first_channel + block.own) * D_STATE;
    const float *const first_state = m.first_state(seq), *const history = m.first_history(p.conv, seq);
    State<D_STATE> state(first_state ? first_state + in_row : nullptr);
    Window own(p.conv, history, channel),
        shared(p.conv, history, block.channel_of<D_STATE>(threadIdx.x % (2 * D_STATE)));
    if (const int later = seq + m.plan.seqs_ahead; threadIdx.x == 0 && later < p.n_seq) {
        if (const float * const states = m.first_state(later)) {
            ptx::prefetch_bulk(states + in_row, 4 * block.width * D_STATE);
        }
    }
    const float A = p.A[block.head], D = p.D[block.head], dt_bias = p.dt_bias[block.head];
    const bool crossed = p.n_seq > 1 && block.is_crossed();
    const unsigned last = computed_here(p.heads_per_group() * p.head_dim / block.width - 1);
    float * const next = computed_here(next_history(m, seq));
    ptx::await_previous_launch();

    own.take(block.rows(p.x));
    shared.take(block.rows(p.x));
    const float z = block.rows(p.z)[channel], dt = block.rows(p.dt)[block.head];
    const float x = own.convolved(), step = exact_softplus(dt + dt_bias), decay = expf(step * A);
    __syncwarp(); // four lanes have read this history
    if (next && lane() % 4 == 0) {
        store_history(next, channel, own.values);
    }
    for (int input = threadIdx.x; input < 2 * D_STATE;) {
        B_and_C[input] = shared.convolved();
        windows[input] = shared.values;
        if ((input += blockDim.x) < 2 * D_STATE) {
            shared = Window(p.conv, history, block.channel_of<D_STATE>(input));
            shared.take(block.rows(p.x));
        }
    }
    __syncthreads();
    const unsigned ticket = m.is_lone() && threadIdx.x == 0 ? atomicInc(m.tickets + block.group, last) : last + 1;

    const float other = __shfl_xor_sync(ALL_LANES, x, 4);
    const float y =
        state.advance(B_and_C, B_and_C + D_STATE, {own_channel() ? other : x, own_channel() ? x : other}, step, decay);
    if (lane() % 4 == 0) {
        m.gated[int64_t(seq) * m.d_inner() + channel] = fmaf(x, D, y) * silu(z);
    }
    state.store((crossed ? p.state_out : m.finish.cache) + seq * m.state_size() + in_row);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        m.crossed[seq] = crossed;
    }
    if ((m.is_lone() ? __syncthreads_or(ticket == last) : block.leads()) && next) {
        for (int input = threadIdx.x; input < 2 * D_STATE; input += blockDim.x) {
            store_history(next, block.channel_of<D_STATE>(input), windows[input]);
        }
    }
}

} // namespace

void mix_one_token(const Job & job, void * stream) {
    const int width = job.plan.block_channels;
    chained(job.plan.mixing, dim3(job.d_inner() / width, job.scan.n_seq), width * THREADS_PER_CHANNEL, 0, stream)
        .run(with_d_state(job.scan.d_state, [](auto size) { return token_kernel<size>; }), job);
}

} // namespace ssd::short_mixer
