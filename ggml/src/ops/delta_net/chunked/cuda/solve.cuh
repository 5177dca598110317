// The triangular system of a chunk, in F32, and the operands that it gives:
//
//     (I + A)^T [W | M^T] = [k decayed to the chunk's end | P^T]
//
// A[t][s] = beta_t k_t . k_s for s < t, and P[t][s] = q_t . k_s for s <= t, each with the decay from s to t. A thread
// solves whole columns by back substitution, and no inverse is formed.

#pragma once

#include "arch/rows.cuh"
#include "ops/delta_net/chunked/cuda/inputs.cuh"

namespace ssd::delta_net::chunked {

// [target][source]. The padding lets lanes move quads of their own rows with no bank conflict.
struct alignas(16) Square {
    float rows[CHUNK][CHUNK + 4];
};

// Two values as two F16 terms each.
struct Split {
    SSD_DEVICE Split(float a, float b) : high(round_pair<GGML_SSD_F16>(a, b)) {
        const float2 rounded = widen(high);
        low = round_pair<GGML_SSD_F16>(a - rounded.x, b - rounded.y);
    }

    SSD_DEVICE static float2 widen(uint32_t word) {
        __half2 pair;
        memcpy(static_cast<void *>(&pair), &word, sizeof word);
        return {__low2float(pair), __high2float(pair)};
    }

    uint32_t high, low;
};

// Of the token first + t, where t is a constant that has no bit in common with `first`.
template <class Word> SSD_DEVICE Word & word_at(TokenMatrix & matrix, unsigned first, int channel, int t = 0) {
    const unsigned own = TokenMatrix::offset(position_of(first), channel), position = position_of(t);
    return *reinterpret_cast<Word *>(matrix.bytes + (own ^ position % 8 * 16) + position * TokenMatrix::LINE_BYTES);
}

// Calls solved(t) as soon as row t is. It reads A below its diagonal alone.
template <int N, class Solved> SSD_DEVICE void back_substitute(float (&x)[CHUNK][N], const Square & A, Solved solved) {
    SSD_UNROLL
    for (int t = CHUNK - 1; t >= 0; --t) {
        solved(t);
        SSD_UNROLL
        for (int first = CHUNK - 4; first >= 0; first -= 4) {
            if (first < t) {
                const Quad a = Quad::at(A.rows[t] + first);
                SSD_UNROLL
                for (int i = 4 * N - 1; i >= 0; --i) {
                    if (const int s = first + i / N; s < t) {
                        x[s][i % N] = fmaf(-a[i / N], x[t][i % N], x[s][i % N]);
                    }
                }
            }
        }
    }
}

// For two adjacent channels.
SSD_DEVICE void solve_W(float (&x)[CHUNK][2], const Square & A, int channel, HeadOperands & to) {
    back_substitute(x, A, [&](int t) {
        const Split terms(x[t][0], x[t][1]);
        word_at<uint32_t>(to.W[0], 0, channel, t) = terms.high;
        word_at<uint32_t>(to.W[1], 0, channel, t) = terms.low;
    });
}

// Lane t has row t of P.
SSD_DEVICE void solve_M(float (&x)[CHUNK][1], const Square & A, HeadOperands & to) {
    back_substitute(x, A, [](int) {});
    const int target = position_of(lane());
    SSD_UNROLL
    for (int piece = 0; piece < CHUNK / 8; ++piece) {
        const auto word = [&](int i) {
            const int source = token_at(8 * piece + 2 * i);
            return round_pair<GGML_SSD_F16>(x[source][0], x[source + 1][0]);
        };
        *reinterpret_cast<uint4 *>(to.M[piece / 2][target / 8][piece % 2][target % 8]) = {word(0), word(1), word(2),
                                                                                          word(3)};
    }
}

// Lane t has token t's.
SSD_DEVICE void store_factors(float kappa, float rho, float beta, float gamma, HeadOperands & to) {
    to.of_v[lane()] = kappa * beta;
    to.of_recall[lane()] = kappa * beta * kappa * gamma;
    to.of_new[lane()] = rho;
    to.of_carry[lane()] = rho * gamma;
}

} // namespace ssd::delta_net::chunked
