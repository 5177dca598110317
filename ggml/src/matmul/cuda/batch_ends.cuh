// What comes before and after a small batch's main loop: the encoding of a token, and the sum of a tile's partials with
// the epilogue. All of a block's warps run these at once while other blocks wait, so each instruction counts.

#pragma once

#include "arch/reductions.cuh"
#include "matmul/cuda/batch_block.cuh"
#include "matmul/cuda/operands.cuh"
#include "matmul/cuda/prologue.cuh"

namespace ssd::matmul::batch {

SSD_DEVICE float largest_in_warp(float magnitude) {
    return __uint_as_float(ptx::max_over_warp(__float_as_uint(magnitude)));
}

// For one of N_WARP warps, each of which takes half a step at a time. Returns the warp's squares, and its largest
// magnitude before the factor.
//
// Product k of a step has four columns of each q, from 64q + 4k on: the even ones in its first 16 bytes, and the odd
// ones in its second. Interleaved, they are from 32(k / 2) + 8q + 4(k % 2) on.
template <int WIDTH, int N_WARP, class Function>
SSD_DEVICE float2 encode(const BatchJob & job, Function function, int warp, int token, float factor) {
    constexpr int N = Function::HAS_FACTOR ? 5 : 9,
                  APART = N_WARP / 2; // steps: that it loads at once, and between them
    const Activations & a = job.activations;
    const Layout & l = job.layout;
    const int q = lane() / 8, k = warp % 2 * 8 + lane() % 8;
    const auto place = [&](int k, int q) {
        return (k / 4 * WIDTH + token) * LINE_BYTES + swizzled(token, k % 4 * 2 + q % 2) + q / 2 * 8;
    };
    float2 own{};
#pragma unroll 1
    for (int first = warp / 2; first < l.n_step; first += N * APART) {
        const int column = first * STEP + 64 * q + 4 * k, start = first * WIDTH * 2 * STEP;
        const float * const values = a.data + token * a.stride + column;
        const float * const factors = a.factor + token * a.factor_stride + column;
        float4 x[N], y[N] = {};
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            const bool exists = i * APART * STEP < a.n_column - column;
            x[i] = ptx::load_quad(values + i * APART * STEP, exists);
            if (Function::HAS_FACTOR) {
                y[i] = ptx::load_quad(factors + i * APART * STEP, exists);
            }
        }
        char * const plain = job.at<char>(l.operands[0] + start + place(k, q));
        char * const interleaved = job.at<char>(l.operands[1] + start + place(4 * q + k / 8 * 2 + k % 2, k % 8 / 2));
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            if (first + i * APART >= l.n_step) {
                break;
            }
            const Quad raw{{x[i].x, x[i].y, x[i].z, x[i].w}};
            const Quad v[1] = {function(raw, {{y[i].x, y[i].y, y[i].z, y[i].w}})};
            own = {Function::IS_NORM ? add_squares(own.x, raw) : 0, fmaxf(own.y, largest_magnitude(v))};
            const uint32_t even = round_pair<GGML_SSD_F16>(v[0][0] * factor, v[0][2] * factor);
            const uint32_t odd = round_pair<GGML_SSD_F16>(v[0][1] * factor, v[0][3] * factor);
            if (l.operands[0]) {
                store_in_strip(plain + i * APART * WIDTH * 2 * STEP, even, odd, q, 8);
            }
            if (l.operands[1]) {
                store_in_strip(interleaved + i * APART * WIDTH * 2 * STEP, even, odd, k / 2, 2);
            }
        }
    }
    return {Function::IS_NORM ? warp_sum(own.x) : 0, largest_in_warp(own.y)};
}

// A tile's partials. Lane 4g + q of a team's warp c has its rows 32r + 4g + c, or if it is paired, row 4g + c of the
// gate (r = 0) and of up. A team's partial has 32 float4 for each pair of tokens, with that lane's at 8c + g. Value 2r
// + j is of token j.
class Partials {
  public:
    SSD_DEVICE Partials(const BatchJob & job, int tile)
        : first_block(tile * job.layout.n_step / job.layout.block_steps),
          count(((tile + 1) * job.layout.n_step - 1) / job.layout.block_steps + 1 - first_block), job(job),
          l(job.layout), tile(tile) {}

    template <int N> SSD_DEVICE void store(const float (&sums)[N], int block, int warp) const {
        float4 * const own = of(block, warp / TEAM_WARPS) + lane() % 4 * WARP + warp % TEAM_WARPS * 8 + lane_row();
        SSD_UNROLL
        for (int i = 0; i < N; i += 4) {
            if (2 * i < job.activations.n_token) {
                __stcg(own + i * WARP, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
            }
        }
    }

    // For a warp, a team's rows, and up to PAIRS of tokens from this one on. It asks for AT_ONCE partials at once.
    template <int PAIRS, int AT_ONCE> SSD_DEVICE void finish(int team, int first_token) const {
        constexpr int TOKENS = 2 * PAIRS;
        const Epilogue & e = job.epilogue;
        const int n_row = job.weights.n_row, n_token = job.activations.n_token - first_token;
        const int row = ((tile * l.n_team + team) * WARP << !job.is_paired()) + lane();
        const int counts[2] = {row < n_row ? n_token : 0, row + WARP < n_row ? n_token : 0}; // of tokens, for each r
        const int64_t first = int64_t(first_token) * n_row + row;

        // Calls each(token, r, that value of the matrix), where it exists.
        const auto for_values = [&](const float * matrix, int n_half, auto each) {
            char * const own = reinterpret_cast<char *>(const_cast<float *>(matrix + first));
            SSD_UNROLL
            for (int token = 0; token < TOKENS; ++token) {
                float * const at = reinterpret_cast<float *>(ptx::advance(own, n_row, 4 * token));
                SSD_UNROLL
                for (int r = 0; r < n_half; ++r) {
                    each(token, r, at + r * WARP, token < counts[r]);
                }
            }
        };
        const auto load = [](const float * from, bool exists) { return __uint_as_float(ptx::load_word(from, exists)); };
        float values[TOKENS][2] = {}, biases[2] = {};
        float2 scales[PAIRS];
        if (e.residual) {
            for_values(e.residual, 2,
                       [&](int token, int r, float * at, bool exists) { values[token][r] = load(at, exists); });
        }
        SSD_UNROLL
        for (int r = 0; r < 2 && e.biases; ++r) {
            biases[r] = load(e.biases + row + r * WARP, counts[r] > 0);
        }
        SSD_UNROLL
        for (int i = 0; i < PAIRS; ++i) {
            scales[i] = __ldcg(job.at<float2>(4 * first_token) + i);
        }
        const float scale = e.scales ? *e.scales : 1;

        Quad sums[PAIRS] = {};
        add_up<AT_ONCE>(sums, of(first_block, team) + first_token * (WARP / 2) + lane() % 4 * 8 + lane() / 4);
        const auto product = [&](int token, int r) {
            return sums[token / 2][2 * r + token % 2] * (token % 2 ? scales[token / 2].y : scales[token / 2].x);
        };
        if (job.is_paired()) {
            return for_values(e.out, 1, [&](int token, int, float * at, bool exists) {
                ptx::store_word(
                    at, __float_as_uint(of_gate(e.glu, product(token, 0)) * of_up(e.glu, product(token, 1))), exists);
            });
        }
        SSD_UNROLL
        for (int i = 0; i < 2 * TOKENS; ++i) {
            values[i / 2][i % 2] = fmaf(product(i / 2, i % 2), scale, biases[i % 2] + values[i / 2][i % 2]) * e.factor;
        }
        if (e.second_residual) {
            for_values(e.second_residual, 2,
                       [&](int token, int r, float * at, bool exists) { values[token][r] += load(at, exists); });
        }
        for_values(e.out, 2, [&](int token, int r, float * at, bool exists) {
            ptx::store_word(at, __float_as_uint(values[token][r]), exists);
        });
    }

    const int first_block, count;

  private:
    SSD_DEVICE float4 * of(int block, int team) const {
        return job.at<float4>(l.partials) + (int64_t(tile + block) * l.n_team + team) * (l.width * (WARP / 2));
    }

    // In the blocks' order. Tokens that do not exist have stale sums, which are dropped.
    template <int AT_ONCE, int PAIRS> SSD_DEVICE void add_up(Quad (&sums)[PAIRS], const float4 * from) const {
        const int stride = l.n_team * l.width * (WARP / 2);
#pragma unroll 1
        for (int left = count; left > 0; left -= AT_ONCE, from += AT_ONCE * stride) {
            float4 parts[AT_ONCE][PAIRS];
            SSD_UNROLL
            for (int i = 0; i < AT_ONCE * PAIRS; ++i) {
                parts[i / PAIRS][i % PAIRS] =
                    ptx::load_quad(from + i / PAIRS * stride + i % PAIRS * WARP, i / PAIRS < left);
            }
            SSD_UNROLL
            for (int i = 0; i < AT_ONCE * PAIRS; ++i) {
                Quad & sum = sums[i % PAIRS];
                const float4 & part = parts[i / PAIRS][i % PAIRS];
                sum = {{sum[0] + part.x, sum[1] + part.y, sum[2] + part.z, sum[3] + part.w}};
            }
        }
    }

    const BatchJob & job;
    const Layout & l;
    int tile;
};

} // namespace ssd::matmul::batch
