// A warp's panel of up to 8 tokens, as the right operand of mma.sync in F16. Each token of a panel has its own scale.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/math.cuh"
#include "arch/reductions.cuh"
#include "arch/rows.cuh"
#include "matmul/cuda/prologue.cuh"

namespace ssd::matmul::few {

template <class T> SSD_DEVICE T * shared_at(int offset) { return reinterpret_cast<T *>(dynamic_shared() + offset); }

// Lane 4t + q has token t, and eight runs of 8 columns: runs 8q + i of the panel, or if it is *interleaved*, 4i + q.
// Word 4i + 2u + j has columns 4u + j and 4u + j + 2 of run i.
struct Operand {
    uint32_t words[32];
    float units[2]; // what the sums of tokens 2q and 2q + 1 are in
};

// A lane reads two quads of each token, a pair of tokens at a time, and the warp transposes them through its buffer.
// Token t is the activations' row row_of(t).
template <int PAIRS, class RowOf> class Encoder {
  public:
    SSD_DEVICE Encoder(const Activations & a, int n_token, RowOf row_of, int panel)
        : a(a), n_token(n_token), row_of(row_of), column(panel * PANEL + 4 * lane()) {}

    // A norm leaves each token's squares in `squares`. Lanes whose token does not exist get one that does, or zeros.
    template <class Function>
    SSD_DEVICE void run(Function function, bool is_interleaved, char * buffer, float * squares, Operand & x) const {
        Quad values[4][2], weights[2] = {};
        uint32_t packed[2 * PAIRS][4];
        const auto load_pair = [&](int pair) {
            SSD_UNROLL
            for (int i = 0; i < 4; ++i) {
                const int token = 2 * pair + i / 2;
                values[token % 4][i % 2] = load(a.data + row_of(token) * a.stride, i % 2, token < n_token);
            }
        };
        load_pair(0);
        SSD_UNROLL
        for (int h = 0; h < 2 && Function::IS_NORM; ++h) {
            weights[h] = load(a.factor, h, true);
        }
        if (PAIRS > 1) {
            load_pair(1);
        }
        SSD_UNROLL
        for (int pair = 0; pair < PAIRS; ++pair) {
            float own_squares[2] = {};
            SSD_UNROLL
            for (int k = 0; k < 2; ++k) {
                const int token = 2 * pair + k;
                Quad results[2];
                SSD_UNROLL
                for (int h = 0; h < 2; ++h) {
                    if (Function::HAS_FACTOR && !Function::IS_NORM) {
                        weights[h] = load(a.factor + row_of(token) * a.factor_stride, h, token < n_token);
                    }
                    own_squares[k] = add_squares(own_squares[k], values[token % 4][h]);
                    results[h] = function(values[token % 4][h], weights[h]);
                }
                const float unit = round(results, packed[token]);
                x.units[k] = pair == 0 || lane() % 4 == pair ? unit : x.units[k];
            }
            if (pair + 2 < PAIRS) {
                load_pair(pair + 2);
            }
            if (Function::IS_NORM) {
                add_up(own_squares, squares + 2 * pair);
            }
        }
        transpose(packed, is_interleaved, buffer, x);
    }

  private:
    SSD_DEVICE Quad load(const float * row, int half, bool exists) const {
        const int first = column + half * (PANEL / 2);
        const float4 v = ptx::load_quad(row + first, exists && first < a.n_column);
        return {{v.x, v.y, v.z, v.w}};
    }

    // The warp's largest magnitude goes to between 2^14 and 2^15. Returns the unit.
    SSD_DEVICE static float round(const Quad (&values)[2], uint32_t (&packed)[4]) {
        constexpr uint32_t ONE = 1 << 23; // of an exponent
        const float largest = fmaxf(largest_magnitude(values), 0x1p-112f);
        const uint32_t unit = (ptx::max_over_warp(__float_as_uint(largest)) & 0x7f800000) - 14 * ONE;
        const float scale = __uint_as_float(254 * ONE - unit);
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            packed[i] = round_pair<GGML_SSD_F16>(values[i / 2][i % 2] * scale, values[i / 2][i % 2 + 2] * scale);
        }
        return __uint_as_float(unit);
    }

    SSD_DEVICE static void add_up(const float (&own)[2], float * squares) {
        const bool is_odd = lane() % 2;
        float sum = (is_odd ? own[1] : own[0]) + __shfl_xor_sync(ALL_LANES, is_odd ? own[0] : own[1], 1);
        SSD_UNROLL
        for (int distance = 2; distance < WARP; distance *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
        if (lane() < 2) {
            squares[lane()] = sum;
        }
    }

    // Run i of lane q lies at unit 9q + i of its token's line.
    SSD_DEVICE void transpose(const uint32_t (&packed)[2 * PAIRS][4], bool is_interleaved, char * buffer,
                              Operand & x) const {
        const int run = lane() / 2, apart = is_interleaved ? 4 : 18;
        uint2 * const to = reinterpret_cast<uint2 *>(buffer) +
                           2 * (is_interleaved ? run % 4 * 9 + run / 4 : run + run / 8) + lane() % 2;
        const uint4 * const from =
            reinterpret_cast<const uint4 *>(buffer) + lane() / 4 % 2 * LINE_UNITS + lane() % 4 * 9;
        SSD_UNROLL
        for (int pair = 0; pair < PAIRS; ++pair) {
            SSD_UNROLL
            for (int i = 0; i < 4; ++i) {
                const uint32_t * const words = packed[2 * pair + i / 2] + i % 2 * 2;
                to[2 * (i / 2 * LINE_UNITS + i % 2 * apart)] = {words[0], words[1]};
            }
            __syncwarp();
            if (pair == 0 || lane() / 8 == pair) {
                SSD_UNROLL
                for (int i = 0; i < 8; ++i) {
                    const uint4 words = from[i];
                    memcpy(x.words + 4 * i, &words, sizeof words);
                }
            }
            __syncwarp();
        }
    }

    const Activations & a;
    int n_token;
    RowOf row_of;
    int column;
};

// Each function has code for 2, 4 and 8 tokens. With branches between the pairs, ptxas spills them. It awaits the
// launch before only once it has found its code.
template <class Function, class RowOf>
SSD_DEVICE void encode(Function function, const Activations & a, int n_token, RowOf row_of, int panel,
                       bool is_interleaved, char * buffer, float * squares, Operand & x) {
    const auto run = [&](auto encoder) {
        ptx::await_previous_launch();
        encoder.run(function, is_interleaved, buffer, squares, x);
    };
    n_token <= 2   ? run(Encoder<1, RowOf>(a, n_token, row_of, panel))
    : n_token <= 4 ? run(Encoder<2, RowOf>(a, n_token, row_of, panel))
                   : run(Encoder<4, RowOf>(a, n_token, row_of, panel));
}

// All the tokens, with their prologue.
SSD_DEVICE void encode(const Activations & a, int panel, bool is_interleaved, char * buffer, float * squares,
                       Operand & x) {
    with_prologue(a, [&](auto function) {
        encode(function, a, a.n_token, [](int token) { return token; }, panel, is_interleaved, buffer, squares, x);
    });
}

} // namespace ssd::matmul::few
