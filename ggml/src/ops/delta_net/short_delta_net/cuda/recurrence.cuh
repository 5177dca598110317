// The delta rule on a state in registers, a token at a time. With q and k before their norms, and the old state S:
//
//     d = beta (v - decay S k / |k|) / |k|     out = scale (decay S q + d k^T q) / |q|     S = decay S + d k^T
//
// So both products read the old state, and their sums cross the lanes together. Eight lanes share ROWS value channels.

#pragma once

#include "arch/reductions.cuh"
#include "ops/delta_net/problem.h"

namespace ssd::short_delta_net {

using namespace cuda;
using delta_net::HEAD_DIM;

constexpr int ROW_LANES = 8; // they move 128 adjacent bytes

// All that a token's value channels have in common.
struct alignas(16) Factors {
    float d_of_v, d_of_state, out_of_state, out_of_d, decay;
};

// For a whole warp.
SSD_DEVICE Factors factors_of(const float * q, const float * k, float g, float beta, float scale, float epsilon) {
    static_assert(HEAD_DIM == 4 * WARP);
    const Quad query = Quad::at(q + 4 * lane()), key = Quad::at(k + 4 * lane());
    float qq = 0, kk = 0, kq = 0;
    SSD_UNROLL
    for (int j = 0; j < 4; ++j) {
        qq = fmaf(query[j], query[j], qq);
        kk = fmaf(key[j], key[j], kk);
        kq = fmaf(key[j], query[j], kq);
    }
    const float of_q = scale * rsqrtf(warp_sum(qq) + epsilon), of_k = rsqrtf(warp_sum(kk) + epsilon), decay = expf(g);
    return {beta * of_k, -beta * of_k * of_k * decay, of_q * decay, of_q * warp_sum(kq), decay};
}

// A lane's part of the state of its value channels. Each pointer is to the first of those.
template <int ROWS> struct State {
    static constexpr int QUADS = HEAD_DIM / 4 / ROW_LANES;

    SSD_DEVICE static int column(int quad) { return (quad * ROW_LANES + lane() % ROW_LANES) * 4; }
    SSD_DEVICE static float over_row(float v) { return row_sum(v + __shfl_xor_sync(ALL_LANES, v, 4)); }

    SSD_DEVICE explicit State(const float * from) {
        SSD_UNROLL
        for (int i = 0; i < ROWS * QUADS; ++i) {
            quads[i] = from ? Quad::at(from + i / QUADS * HEAD_DIM + column(i % QUADS)) : Quad{};
        }
    }

    // nvcc splits the first of these into four if they are plain stores.
    SSD_DEVICE void store(float * to) const {
        SSD_UNROLL
        for (int i = 0; i < ROWS * QUADS; ++i) {
            const Quad & s = quads[i];
            __stcg(reinterpret_cast<float4 *>(to + i / QUADS * HEAD_DIM + column(i % QUADS)),
                   float4{s[0], s[1], s[2], s[3]});
        }
    }

    // By a factor for each key channel. The token that follows then has a decay of 1.
    SSD_DEVICE void decay(const float * decays) {
        SSD_UNROLL
        for (int i = 0; i < ROWS * QUADS; ++i) {
            const Quad factors = Quad::at(decays + column(i % QUADS));
            quads[i] = make_quad([&](int j) { return quads[i][j] * factors[j]; });
        }
    }

    // Takes in a token, and writes its output.
    SSD_DEVICE void advance(const float * q, const float * k, const float * v, const Factors f, float * out) {
        Quad keys[QUADS];
        float with_k[ROWS] = {}, with_q[ROWS] = {};
        SSD_UNROLL
        for (int quad = 0; quad < QUADS; ++quad) {
            const Quad query = Quad::at(q + column(quad));
            keys[quad] = Quad::at(k + column(quad));
            SSD_UNROLL
            for (int i = 0; i < 4 * ROWS; ++i) {
                const int row = i % ROWS, j = i / ROWS;
                with_k[row] = fmaf(quads[row * QUADS + quad][j], keys[quad][j], with_k[row]);
                with_q[row] = fmaf(quads[row * QUADS + quad][j], query[j], with_q[row]);
            }
        }
        float y[ROWS];
        SSD_UNROLL
        for (int row = 0; row < ROWS; ++row) {
            const float d = fmaf(f.d_of_state, over_row(with_k[row]), f.d_of_v * v[row]);
            y[row] = fmaf(f.out_of_state, over_row(with_q[row]), f.out_of_d * d);
            SSD_UNROLL
            for (int i = 0; i < 4 * QUADS; ++i) {
                float & value = quads[row * QUADS + i / 4].v[i % 4];
                value = fmaf(value, f.decay, d * keys[i / 4][i % 4]);
            }
        }
        static_assert(ROWS <= 2);
        if (const int row = lane() % ROW_LANES; row < ROWS) {
            out[row] = row == 0 ? y[0] : y[ROWS - 1];
        }
    }

    Quad quads[ROWS * QUADS];
};

} // namespace ssd::short_delta_net
