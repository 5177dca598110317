// The mixer of several tokens a sequence. They pass through shared memory, a tile at a time.

#include "ops/mamba2/short_mixer/cuda/recurrence.cuh"
#include "runtime/cuda/chained.h"

namespace ssd::short_mixer {
namespace {

template <int D_STATE, int COUNT> struct alignas(16) Tokens {
    float inputs[COUNT][2 * D_STATE + MOST_BLOCK_CHANNELS]; // B, C and the block's x
    float y[COUNT][MOST_BLOCK_CHANNELS];
    float step[COUNT], decay[COUNT];
};

// What a thread reads for a tile: a column of B or C, a part of one of x and of z, and perhaps a token's dt.
template <int D_STATE, int COUNT> struct Share {
    static constexpr int PART = COUNT / THREADS_PER_CHANNEL;
    static constexpr int PITCH = sizeof Tokens<D_STATE, COUNT>::inputs[0] / sizeof(float);

    SSD_DEVICE static int dt_token() { return blockDim.x - 1 - threadIdx.x; }

    SSD_DEVICE Share(const Block & block, const Column & B_or_C, const Column & x, int first, int part)
        : shared(B_or_C, first), own(x, first + part) {
        const ScanProblem & p = block.p;
        dt = block.rows(p.dt)[lesser(first + dt_token(), p.n_token - 1) * p.dt.stride_token + block.head];
        SSD_UNROLL
        for (int i = 0; i < PART; ++i) {
            z[i] = block.rows(p.z)[lesser(first + part + i, p.n_token - 1) * p.z.stride_token + x.channel];
        }
    }

    Run<COUNT> shared;
    Run<PART> own;
    float z[PART], dt;
};

// Takes in `count` tokens from `first` on, and leaves their y in the tile.
template <int D_STATE, int COUNT>
SSD_DEVICE void advance(State<D_STATE> & state, Tokens<D_STATE, COUNT> & tile, const Block & block, int first,
                        int count, float D, float * snapshots, int64_t stride_snapshot) {
    const auto take = [&](int t) {
        const float *const B = tile.inputs[t], *const x = B + 2 * D_STATE + block.own;
        const float y = state.advance(B, B + D_STATE, {x[0], x[1]}, tile.step[t], tile.decay[t]);
        return fmaf(own_channel() ? x[1] : x[0], D, y);
    };
    const auto leave = [&](int t, float y) {
        if (lane() % 4 == 0) {
            tile.y[t][block.own + own_channel()] = y;
        }
    };
    const int last = block.p.n_token - 1 - first, n_snapshot = block.m.finish.n_snapshot;
    int t = 0;
#pragma unroll 1
    for (; COUNT > SHORT_TILE && t + 1 < lesser(count, last + 1 - n_snapshot); t += 2) {
        const float y[] = {take(t), take(t + 1)};
        leave(t, y[0]);
        leave(t + 1, y[1]);
    }
#pragma unroll 1
    for (; t < count; ++t) {
        leave(t, take(t));
        if (last - t < n_snapshot) {
            state.store(snapshots + (last - t) * stride_snapshot);
        }
    }
}

// Up to MIDDLE_TILE tokens are one tile, and a block has so few registers that it starts beside the product before it.
template <int D_STATE, int COUNT, bool IS_ONE_TILE = (D_STATE <= 128 && COUNT <= MIDDLE_TILE)>
__global__ void __launch_bounds__(MOST_BLOCK_CHANNELS * THREADS_PER_CHANNEL, IS_ONE_TILE ? 2 : 1)
    tokens_kernel(const __grid_constant__ Job m) {
    using Own = Share<D_STATE, COUNT>;
    constexpr int PART = Own::PART, PITCH = Own::PITCH;
    __shared__ Tokens<D_STATE, COUNT> tile;
    ptx::release_next_launch();
    const Block block(m);
    const ScanProblem & p = m.scan;
    const int seq = block.seq, n_input = 2 * D_STATE + block.width;
    if (!m.is_settled) {
        ptx::await_previous_launch();
    }
    const int64_t in_row = int64_t(block.first_channel + block.own) * D_STATE;
    const float *const first_state = m.first_state(seq), *const history = m.first_history(p.conv, seq);
    State<D_STATE> state(first_state ? first_state + in_row : nullptr);
    const float A = p.A[block.head], D = p.D[block.head], dt_bias = p.dt_bias[block.head];
    const bool crossed = block.is_crossed();
    const int channel = computed_here(threadIdx.x % block.width),
              part = computed_here(threadIdx.x / block.width * PART);
    const Column B_or_C = block.column(history, computed_here(block.channel_of<D_STATE>(threadIdx.x % (2 * D_STATE))));
    const Column x = block.column(history, block.first_channel + channel);
    B_or_C.prefetch();
    x.prefetch();
    ptx::await_previous_launch();

    float * const gated = m.gated + int64_t(seq) * p.n_token * m.d_inner() + x.channel;
    Own share(block, B_or_C, x, 0, part);
    for (int first = 0; first < (IS_ONE_TILE ? 1 : p.n_token); first += COUNT) {
        const int count = lesser(COUNT, p.n_token - first);
        if (threadIdx.x < 2 * D_STATE) {
            share.shared.convolve_to(tile.inputs[0] + threadIdx.x, PITCH);
        }
        share.own.convolve_to(tile.inputs[part] + 2 * D_STATE + channel, PITCH);
#pragma unroll 1
        for (int input = threadIdx.x + blockDim.x; input < 2 * D_STATE; input += blockDim.x) {
            Run<COUNT>(block.column(history, block.channel_of<D_STATE>(input)), first)
                .convolve_to(tile.inputs[0] + input, PITCH);
        }
        if (const int t = share.dt_token(); t < count) {
            tile.step[t] = exact_softplus(share.dt + dt_bias);
            tile.decay[t] = expf(tile.step[t] * A);
        }
        float gates[PART];
        SSD_UNROLL
        for (int i = 0; i < PART; ++i) {
            gates[i] = silu(share.z[i]);
        }
        if (!IS_ONE_TILE && first + COUNT < p.n_token) {
            share = Own(block, B_or_C, x, first + COUNT, part);
        }
        __syncthreads();
        advance(state, tile, block, first, count, D,
                (crossed ? p.state_out : m.finish.cache) + seq * m.state_size() + in_row,
                crossed ? m.finish.snapshot_size : m.finish.cache_stride_snapshot);
        __syncthreads();
        SSD_UNROLL
        for (int i = 0; i < PART; ++i) {
            if (const int t = part + i; t < count) {
                gated[int64_t(first + t) * m.d_inner()] = tile.y[t][channel] * gates[i];
            }
        }
    }

    float * const windows = m.histories + int64_t(seq) * p.next_history.n_window * m.history_size();
#pragma unroll 1
    for (int input = threadIdx.x + (block.leads() ? 0 : 2 * D_STATE); input < n_input; input += blockDim.x) {
        block.column(history, block.channel_of<D_STATE>(input))
            .store_histories(windows, p.next_history.n_window, m.history_size());
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        m.crossed[seq] = crossed;
    }
}

template <int D_STATE> auto kernel_for(int n_token) {
    const int count = tile_tokens(D_STATE, n_token);
    return count == SHORT_TILE    ? tokens_kernel<D_STATE, SHORT_TILE>
           : count == MIDDLE_TILE ? tokens_kernel<D_STATE, MIDDLE_TILE>
                                  : tokens_kernel<D_STATE, tile_tokens(D_STATE, MOST_TOKENS)>;
}

} // namespace

void mix_tokens(const Job & job, void * stream) {
    const int width = job.plan.block_channels;
    chained(job.plan.mixing, dim3(job.d_inner() / width, job.scan.n_seq), width * THREADS_PER_CHANNEL, 0, stream)
        .run(with_d_state(job.scan.d_state, [&](auto size) { return kernel_for<size>(job.scan.n_token); }), job);
}

} // namespace ssd::short_mixer
