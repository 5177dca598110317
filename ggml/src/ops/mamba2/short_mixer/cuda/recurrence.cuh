// What the short mixer's kernels share. They go token by token, in F32:
//
//     x, B, C = silu(conv(rows) + bias)      step = softplus(dt + dt_bias)
//     state   = state exp(step A) + step x B^T
//     gated   = (state C + D x) silu(z)
//
// A block has some channels of one head of one sequence. Eight lanes share two channels, and hold their state in
// registers from its one read to its one write.
//
// No block waits for another. What another block may still have to read is written by commit_mixer(), which also
// applies the norm: the convolution's history, and the state of a sequence that is crossed.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "ops/mamba2/short_mixer/plan.h"
#include "recurrent/cuda/convolution.cuh"

namespace ssd::short_mixer {

using namespace cuda;

constexpr int CHANNEL_LANES = 8; // they move 128 adjacent bytes
constexpr int LANE_CHANNELS = WARP_CHANNELS * CHANNEL_LANES / WARP;
constexpr int THREADS_PER_CHANNEL = WARP / WARP_CHANNELS;

struct Job : Problem {
    Plan plan;
    float *gated, *histories; // see Plan
    int * crossed;
    unsigned * tickets;
};

// Each launches one kernel.
void mix_tokens(const Job & job, void * stream);
void mix_one_token(const Job & job, void * stream);

struct Block {
    SSD_DEVICE explicit Block(const Job & m)
        : m(m), p(m.scan), width(m.plan.block_channels), first_channel(blockIdx.x * width), seq(blockIdx.y),
          head(first_channel / p.head_dim), group(head / p.heads_per_group()),
          own(threadIdx.x / CHANNEL_LANES * LANE_CHANNELS) {}

    // A group's first block stores the history of its B and C.
    SSD_DEVICE bool leads() const { return first_channel == group * p.heads_per_group() * p.head_dim; }

    // The convolution's channel for an input, where those are B, C and the block's x.
    template <int D_STATE> SSD_DEVICE int channel_of(int input) const {
        return input >= 2 * D_STATE ? first_channel + input - 2 * D_STATE
                                    : m.d_inner() + (input / D_STATE * p.n_group + group) * D_STATE + input % D_STATE;
    }

    SSD_DEVICE const float * rows(const ggml_ssd_rows & of) const {
        return static_cast<const float *>(of.data) + seq * of.stride_seq;
    }

    SSD_DEVICE Column column(const float * history, int channel) const {
        return {p.conv, rows(p.x), p.x.stride_token, p.n_token, history, channel};
    }

    // For all threads.
    SSD_DEVICE bool is_crossed() const {
        bool found = false;
        for (int other = threadIdx.x; other < p.n_seq; other += blockDim.x) {
            found |= other != seq && m.writes_row(seq, p.ids[other], m.finish.n_snapshot);
        }
        return __syncthreads_or(found);
    }

    const Job & m;
    const ScanProblem & p;
    int width, first_channel, seq, head, group;
    int own; // the first of the lane's channels, among the block's
};

// Of the two channels of eight lanes, four lanes hold the result of each.
SSD_DEVICE int own_channel() { return lane() / 4 % LANE_CHANNELS; }

// A lane's part of the state of its channels. Each pointer is to the first of those.
template <int D_STATE> struct State {
    static constexpr int QUADS = D_STATE / 4 / CHANNEL_LANES;
    static_assert(QUADS * 4 * CHANNEL_LANES == D_STATE);

    SSD_DEVICE static int column(int quad) { return (quad * CHANNEL_LANES + lane() % CHANNEL_LANES) * 4; }

    SSD_DEVICE explicit State(const float * from) {
        SSD_UNROLL
        for (int i = 0; i < LANE_CHANNELS * QUADS; ++i) {
            quads[i] = from ? Quad::at(from + i / QUADS * D_STATE + column(i % QUADS)) : Quad{};
        }
    }

    SSD_DEVICE void store(float * to) const {
        SSD_UNROLL
        for (int i = 0; i < LANE_CHANNELS * QUADS; ++i) {
            quads[i].store(to + i / QUADS * D_STATE + column(i % QUADS));
        }
    }

    // Takes in a token. Returns state C for the lane's channel `own_channel()`.
    SSD_DEVICE float advance(const float * B, const float * C, const float (&x)[LANE_CHANNELS], float step,
                             float decay) {
        float y[LANE_CHANNELS] = {};
        SSD_UNROLL
        for (int quad = 0; quad < QUADS; ++quad) {
            const Quad b = Quad::at(B + column(quad)), c = Quad::at(C + column(quad));
            SSD_UNROLL
            for (int i = 0; i < 4 * LANE_CHANNELS; ++i) {
                const int channel = i % LANE_CHANNELS, j = i / LANE_CHANNELS;
                float & value = quads[channel * QUADS + quad].v[j];
                value = fmaf(value, decay, b[j] * (x[channel] * step));
                y[channel] = fmaf(value, c[j], y[channel]);
            }
        }
        static_assert(LANE_CHANNELS == 2 && CHANNEL_LANES == 8);
        const bool is_second = own_channel();
        return row_sum((is_second ? y[1] : y[0]) + __shfl_xor_sync(ALL_LANES, is_second ? y[0] : y[1], 4));
    }

    Quad quads[LANE_CHANNELS * QUADS];
};

// Calls use(d_state) with a constant.
template <class Use> auto with_d_state(int d_state, Use use) {
    return d_state == 64    ? use(std::integral_constant<int, 64>())
           : d_state == 96  ? use(std::integral_constant<int, 96>())
           : d_state == 128 ? use(std::integral_constant<int, 128>())
                            : use(std::integral_constant<int, 256>());
}

} // namespace ssd::short_mixer
