// A warp that carries 16 value channels of the state over the chunks, and writes their outputs.

#pragma once

#include "arch/ptx/copy.cuh"
#include "arch/rows.cuh"
#include "ops/delta_net/chunked/cuda/block.cuh"
#include "ops/delta_net/chunked/cuda/state.cuh"
#include "recurrent/cuda/convolution.cuh"

#include <cstddef>

namespace ssd::delta_net::chunked {

constexpr int LANE_TOKENS = CHUNK / 4;
constexpr int TIGHTEN_EVERY = 8; // chunks

static_assert(WARP_CHANNELS == TILE && LANE_TOKENS == 8);

// This lane's two channels of its eight tokens.
template <Values VALUES>
SSD_DEVICE void read_values(Tile (&v)[TOKEN_TILES], const ValueRows & rows, const Quad (&weights)[2]) {
    constexpr bool CONVOLVES = VALUES == Values::CONVOLVED;
    const float * const own = rows.values + ValueRows::offset(lane() % 4 * LANE_TOKENS);
    float taps[2][CONV_HISTORY + LANE_TOKENS];
    SSD_UNROLL
    for (int row = CONVOLVES ? 0 : CONV_HISTORY; row < CONV_HISTORY + LANE_TOKENS; ++row) {
        const float * const from = own + ValueRows::offset(row);
        const float2 pair = VALUES == Values::BF16 ? from_bf16(reinterpret_cast<const uint32_t *>(from)[lane_row()])
                                                   : reinterpret_cast<const float2 *>(from)[lane_row()];
        taps[0][row] = pair.x, taps[1][row] = pair.y;
    }
    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        v[i] = make_tile([&](int r, int j) {
            return CONVOLVES ? convolve(weights[r], -0.f, taps[r] + 4 * i + j) : taps[r][CONV_HISTORY + 4 * i + j];
        });
    }
}

// The first `n_token` of them.
template <Values VALUES>
SSD_DEVICE void write_outputs(const Tile (&y)[TOKEN_TILES], float * to, int64_t stride, int n_token) {
    SSD_UNROLL
    for (int t = 0; t < LANE_TOKENS; ++t, to += stride) {
        const float a = y[t / 4](0, t % 4), b = y[t / 4](1, t % 4);
        if constexpr (VALUES == Values::BF16) {
            ptx::store_word(to, round_pair<GGML_SSD_BF16>(a, b), t < n_token);
        } else {
            ptx::store_pair(to, a, b, t < n_token);
        }
    }
}

SSD_DEVICE Quad of_tile(const float * factors, int i) { return Quad::at(factors + lane() % 4 * LANE_TOKENS + 4 * i); }

// Takes the state over one chunk. It calls read(v) while the first products run, and finish(outputs) once it has done
// with the stage.
template <class Engine, bool GATES_CHANNELS, class Read, class Finish>
SSD_DEVICE void advance(State & state, const char * stage, Read read, Finish finish) {
    const HeadOperands & head = *reinterpret_cast<const HeadOperands *>(stage + sizeof(KeyOperands));
    const uint32_t keys = ptx::shared_address(stage), operands = keys + sizeof(KeyOperands);
    const float old_unit[2] = {state.unit[0], state.unit[1]};

    Fragment<1> rounded[KEY_TILES];
    SSD_UNROLL
    for (int k = 0; k < KEY_TILES; ++k) {
        rounded[k] = Fragment<1>(state.tiles[k]);
    }
    Tile recalled[TOKEN_TILES], carried[TOKEN_TILES], R[TOKEN_TILES];
    Engine::start(rounded);
    Engine::read(recalled, rounded, keys + offsetof(KeyOperands, k));
    Engine::read(carried, rounded, keys + offsetof(KeyOperands, q));
    read(R);
    Quad of_recall[TOKEN_TILES];
    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        const Quad of_v = of_tile(head.of_v, i);
        of_recall[i] = of_tile(head.of_recall, i);
        R[i] = make_tile([&](int r, int j) { return R[i](r, j) * of_v[j]; });
    }
    const float decay = head.decay;
    Engine::pin(R);
    Engine::template wait<1>(recalled);

    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        R[i] = make_tile(
            [&](int r, int j) { return fmaf(recalled[i](r, j) * of_recall[i][j], -old_unit[r], R[i](r, j)); });
    }
    float inverse[2];
    SSD_UNROLL
    for (int r = 0; r < 2; ++r) {
        inverse[r] = state.set_bound(r, next_bound(state.bound[r], decay, sum_of_magnitudes(R, r) * BC_RANGE));
    }
    Fragment<1> residual[TOKEN_TILES];
    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        residual[i] = Fragment<1>(scale_rows(R[i], inverse));
    }
    // Tensor cores truncate their sums. The chunk's sum starts from zero, so that this bias never builds up in the
    // state.
    Tile mixed[TOKEN_TILES], added[KEY_TILES];
    Engine::start(residual);
    Engine::mix(mixed, residual, operands + offsetof(HeadOperands, M));
    Engine::update(added, residual, operands + offsetof(HeadOperands, W));
    Engine::template wait<1>(carried, mixed);

    Tile out[TOKEN_TILES];
    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        const Quad of_new = of_tile(head.of_new, i), of_carry = of_tile(head.of_carry, i);
        out[i] = make_tile([&](int r, int j) {
            return fmaf(carried[i](r, j) * of_carry[j], old_unit[r], mixed[i](r, j) * of_new[j] * state.unit[r]);
        });
    }
    Engine::pin(out);
    Engine::template wait<0>(added);

    SSD_UNROLL
    for (int n = 0; n < KEY_TILES; ++n) {
        const float * const decays = head.decays + n * TILE + lane() % 4 * 2;
        state.tiles[n] = make_tile([&](int r, int j) {
            const float factor = (GATES_CHANNELS ? decays[j / 2 * 8 + j % 2] : decay) * old_unit[r] * inverse[r];
            return fmaf(state.tiles[n](r, j), factor, added[n](r, j));
        });
    }
    finish(out);
}

template <class Engine, bool GATES_CHANNELS, Values VALUES>
SSD_DEVICE void consume(const Job & job, const Plan & plan, const Share & own, int index) {
    const int channel = own.channel + index * WARP_CHANNELS, lane_channel = channel + 2 * lane_row();
    const int lane_token = lane() % 4 * LANE_TOKENS;
    const auto snapshot = [&](int i) { return job.snapshot(i, own.seq, own.head) + channel * HEAD_DIM; };
    const float * const first = job.first_chunk    ? job.snapshot(0, own.seq, own.head)
                                : job.first_states ? job.gathered_state(own.seq, own.head)
                                                   : job.first_state(own.seq, own.head);
    State state(first ? first + channel * HEAD_DIM : nullptr);
    Quad weights[2] = {};
    if constexpr (VALUES == Values::CONVOLVED) {
        const float * const from = job.v.conv.weights + (own.head * HEAD_DIM + lane_channel) * CONV_WIDTH;
        weights[0] = Quad::at(from), weights[1] = Quad::at(from + CONV_WIDTH);
    }
    float * const out = job.out.at(own.seq, lane_token, own.head) + lane_channel / (VALUES == Values::BF16 ? 2 : 1);

    auto ring = ring_of(plan);
    for (int chunk = job.first_chunk; chunk < job.first_chunk + job.n_chunk; ++chunk, ring.advance()) {
        const Span span = job.chunks[chunk];
        const ValueRows & rows = reinterpret_cast<const ValueRows *>(ring.stage() + OPERAND_BYTES)[index];
        ring.await_full();
        advance<Engine, GATES_CHANNELS>(
            state, ring.stage(), [&](Tile(&v)[TOKEN_TILES]) { read_values<VALUES>(v, rows, weights); },
            [&](const Tile(&y)[TOKEN_TILES]) {
                // The fence waits for earlier stores, so these follow it.
                ptx::proxy_fence_shared();
                ptx::barrier_arrive(ring.empty());
                write_outputs<VALUES>(y, out + span.first * job.out.stride_token, job.out.stride_token,
                                      span.n_token - lane_token);
            });
        if (const int age = job.chunks.count() - 1 - chunk; age > 0 && age <= job.chunks.n_single) {
            state.store(snapshot(age));
        }
        if (chunk % TIGHTEN_EVERY == TIGHTEN_EVERY - 1) {
            state.tighten_bounds();
        }
    }
    state.store(snapshot(0));
}

} // namespace ssd::delta_net::chunked
