// How a preparing block reads its chunk: q and k with their convolution and norm, the gates, and the caches' rows.

#pragma once

#include "arch/reductions.cuh"
#include "arch/scales.cuh"
#include "ops/delta_net/chunked/cuda/job.h"
#include "recurrent/cuda/convolution.cuh"

namespace ssd::delta_net::chunked {

using namespace cuda;

constexpr int PREPARE_WARPS = 4, PREPARE_THREADS = PREPARE_WARPS * WARP;
constexpr int RUN = CHUNK / 2; // tokens of q or of k that a warp reads

static_assert(CHUNK == WARP && HEAD_DIM == 4 * WARP, "a lane has a token, or four channels");

// Blocks take the last chunks first, so that the first are still in the L2 cache when the recurrence starts.
struct Place {
    SSD_DEVICE Place(const Job & job, int n_head)
        : head(blockIdx.x % n_head), seq(blockIdx.x / n_head % job.n_seq),
          chunk(job.first_chunk + job.n_chunk - 1 - blockIdx.x / n_head / job.n_seq), span(job.chunks[chunk]),
          role((warp() + blockIdx.x + blockIdx.x / 8) % PREPARE_WARPS) {}

    // The blocks that come first have the time to spare.
    SSD_DEVICE bool gathers_caches(const Job & job) const { return job.first_chunk == 0 && chunk == job.n_chunk - 1; }

    int head, seq, chunk;
    Span span;
    int role; // the warp's. Roles differ in work, so they rotate over an SM's schedulers
};

// Calls take(t, this lane's four channels) for RUN tokens first + t. The channels are scaled by a power of two
// to a length under BC_RANGE, and times units[token] they are the token's. Tokens past the chunk's end are finite.
template <class Take>
SSD_DEVICE void read_run(const Job & job, const Input & input, const Place & at, int key_head, int first, float * units,
                         Take take) {
    const int channel = key_head * HEAD_DIM + 4 * lane(), start = at.span.first + first;
    const float * from = input.at(at.seq, start, key_head);
    const int n_token = at.span.n_token - first;
    Quad rows[CONV_HISTORY + RUN];
    if (job.is_bf16) {
        uint2 words[RUN];
        from += 2 * lane();
        SSD_UNROLL
        for (int t = 0; t < RUN; ++t, from += input.stride_token) {
            words[t] = t < n_token ? *reinterpret_cast<const uint2 *>(from) : uint2{};
        }
        SSD_UNROLL
        for (int t = 0; t < RUN; ++t) {
            const float2 a = from_bf16(words[t].x), b = from_bf16(words[t].y);
            rows[CONV_HISTORY + t] = {{a.x, a.y, b.x, b.y}};
        }
    } else {
        from += 4 * lane() - CONV_HISTORY * input.stride_token;
        SSD_UNROLL
        for (int t = -CONV_HISTORY; t < RUN; ++t, from += input.stride_token) {
            const bool is_read = t < n_token && (t >= 0 || (job.convolves() && start + t >= 0));
            rows[CONV_HISTORY + t] = is_read ? Quad::at(from) : Quad{};
        }
    }
    if (!job.is_bf16 && job.convolves()) {
        const float * const history = start < CONV_HISTORY ? job.first_history(input, at.seq) : nullptr;
        SSD_UNROLL
        for (int i = 0; i < CONV_HISTORY; ++i) {
            if (history && start + i < CONV_HISTORY) {
                rows[i] = make_quad([&](int j) { return history[(channel + j) * CONV_HISTORY + start + i]; });
            }
        }
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            const Quad weights = Quad::at(input.conv.weights + (channel + j) * CONV_WIDTH);
            SSD_UNROLL
            for (int t = CONV_HISTORY + RUN - 1; t >= CONV_HISTORY; --t) {
                const float taps[] = {rows[t - 3][j], rows[t - 2][j], rows[t - 1][j], rows[t][j]};
                rows[t].v[j] = convolve(weights, -0.f, taps);
            }
        }
    }

    // Each step halves the tokens that a lane sums, until lanes 2t and 2t + 1 have token t.
    float squares[RUN];
    SSD_UNROLL
    for (int t = 0; t < RUN; ++t) {
        squares[t] = add_squares(0, rows[CONV_HISTORY + t]);
    }
    SSD_UNROLL
    for (int step = 1; step <= 4; ++step) {
        const int half = RUN >> step;
        const bool is_upper = lane() & 2 * half;
        SSD_UNROLL
        for (int t = 0; t < RUN / 2; ++t) {
            if (t < half) {
                const float low = squares[t], high = squares[half + t];
                squares[t] = (is_upper ? high : low) + __shfl_xor_sync(ALL_LANES, is_upper ? low : high, 2 * half);
            }
        }
    }
    const float sum = squares[0] + __shfl_xor_sync(ALL_LANES, squares[0], 1);
    const float floored = sum + 0x1p-120f; // the squares of a tiny row vanish
    const Scale scale(floored * rsqrtf(floored));
    const float unit = scale.value() / BC_RANGE * (job.normalises_qk ? rsqrtf(sum + job.qk_epsilon) : 1);
    SSD_UNROLL
    for (int t = 0; t < RUN; ++t) {
        const float factor = __shfl_sync(ALL_LANES, scale.inverse() * BC_RANGE, 2 * t);
        take(t, make_quad([&](int j) { return rows[CONV_HISTORY + t][j] * factor; }));
    }
    if (lane() % 2 == 0) {
        units[first + lane() / 2] = lane() / 2 < n_token ? unit : 0;
    }
}

SSD_DEVICE float log_decay(float g, float dt_bias, float A) {
    const float x = g + dt_bias;
    return (x > 20 ? x : log1pf(expf(x))) * A;
}

SSD_DEVICE float activate_beta(const Job & job, float beta) {
    return job.beta_is_logit ? ptx::reciprocal(1 + expf(-beta)) : beta;
}

// Copies what the recurrence needs from the caches, before its launch writes to them.
SSD_DEVICE void gather_caches(const Job & job, int seq, int head) {
    static_assert(PREPARE_THREADS == HEAD_DIM);
    if (job.value_history) {
        const float * const history = job.first_history(job.v, seq);
        const Quad old = make_quad([&](int i) {
            return history && i < CONV_HISTORY ? history[(head * HEAD_DIM + threadIdx.x) * CONV_HISTORY + i] : 0;
        });
        SSD_UNROLL
        for (int i = 0; i < CONV_HISTORY; ++i) {
            job.value_before_start(seq, i - CONV_HISTORY, head)[threadIdx.x] = old[i];
        }
    }
    if (job.first_states) {
        constexpr int BATCH = 8, STEP = 4 * PREPARE_THREADS;
        const float * const from = job.first_state(seq, head);
        for (int at = 4 * threadIdx.x; at < HEAD_STATE_SIZE; at += BATCH * STEP) {
            Quad quads[BATCH];
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                quads[i] = from ? Quad::at(from + at + i * STEP) : Quad{};
            }
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                quads[i].store(job.gathered_state(seq, head) + at + i * STEP);
            }
        }
    }
}

} // namespace ssd::delta_net::chunked
