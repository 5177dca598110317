// What a prompt's consumers do with a tile's sums: scales, biases, a residual, or the next product's operands. The
// epilogues that need a launch of their own are in finish.cu.

#pragma once

#include "matmul/cuda/operands.cuh"
#include "matmul/cuda/prologue.cuh"
#include "matmul/cuda/scheduler.cuh"

namespace ssd::matmul {

// A thread's i-th token, counted from its first, and that token's sum for its row r. Its two rows are adjacent.
SSD_DEVICE int token_at(int i) { return i / 2 * 8 + i % 2; }
template <class Sums> SSD_DEVICE auto & sum_at(Sums & sums, int i, int r) { return sums[i / 2 * 4 + 2 * r + i % 2]; }

// In a dense hand-over, a product applies a squared ReLU and writes the next product's F16 operands, where its own F32
// results would have gone.
//
// A token's scale depends on all its values, of which a warp has only a strip: the 16 that one wgmma will read. So each
// strip is scaled on its own, and its largest value is noted. Strips within F16's range all have a scale of 1, so
// settle_operands() has few to bring to their token's scale.
namespace gemm {

constexpr int NOTED_TOKENS = 8; // whose largest values lie side by side

// The top half of an F32 that is not negative, which orders them as integers.
using Largest = uint16_t;

// What a strip or a token is multiplied by.
SSD_DEVICE float factor_for(uint32_t largest) {
    const float value = __uint_as_float(largest << 16);
    return largest == 0 || needs_no_scale(value) ? 1 : Scale(value).inverse() * F16_RANGE;
}

// Of a token whose number NOTED_TOKENS divides.
SSD_DEVICE Largest * largest_of(const Handover & handover, int token, int strip, int n_step) {
    return handover.largest + int64_t(token) * n_step * STRIPS + strip * NOTED_TOKENS;
}

// The first of a thread's two rows within its block, such that warp w has strip w, and lane row g its place g.
SSD_DEVICE int row_in_strip(int warp) { return lane_row() / 2 * (STEP / 4) + warp * 4 + lane_row() % 2 * 2; }

// For a warp. The sums of rows past the last are not used.
template <int N>
SSD_DEVICE void hand_over(const float (&sums)[N], bool has_rows, const Handover & handover, int first_token, int strip,
                          int n_step) {
    const int q = lane() % 4;
    Largest * const noted = largest_of(handover, first_token, strip, n_step) + 2 * q;
    char * const first = handover.tiles + tiled_offset(first_token + lane_row(), strip, q % 2, n_step) + q / 2 * 8;
    SSD_UNROLL
    for (int n = 0; n < N / 4; ++n) {
        float v[4];
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            const float sum = sums[4 * n + i];
            v[i] = has_rows && sum > 0 ? sum * sum : 0;
        }
        uint32_t largest = __byte_perm(__float_as_uint(fmaxf(v[0], v[2])), __float_as_uint(fmaxf(v[1], v[3])), 0x7632);
        SSD_UNROLL
        for (int distance = 4; distance < WARP; distance *= 2) {
            largest = __vmaxu2(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        }
        ptx::store_word(noted + n * NOTED_TOKENS * n_step * STRIPS, largest, lane_row() == 0);

        const float factors[2] = {factor_for(largest & 0xffff), factor_for(largest >> 16)};
        const auto row = [&](int r) {
            return ptx::transpose_matrix(round_pair<GGML_SSD_F16>(v[2 * r] * factors[0], v[2 * r + 1] * factors[1]));
        };
        const uint32_t even = row(0), odd = row(1);
        store_in_strip(first + tiled_offset(8 * n, 0, 0, n_step), even, odd, q, 1);
    }
}

// out = sums times their token's scale, plus the biases and the residual; or the hand-over. The first two are of the
// block's tile.
template <bool MAY_HAND_OVER = true, int N>
SSD_DEVICE void store(float (&sums)[N], const Slab & slab, int first_token, int first_row, int own_row, int warp) {
    const int n_row = slab.weights.n_row, row = first_row + own_row, token = first_token + lane() % 4 * 2;
    const int n_token = row < n_row ? slab.activations.n_token - token : 0;
    const int64_t first = token * slab.out_stride + row;
    const float * scales = slab.at<float>(slab.layout.token_scales) + token;
    const auto next = [&](char * line, int i) {
        return ptx::advance(line, int(slab.out_stride) * 4, token_at(i + 1) - token_at(i));
    };

    SSD_UNROLL
    for (int i = 0; i < N / 2; i += 2) {
        const float2 scale = *reinterpret_cast<const float2 *>(scales + token_at(i));
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            sum_at(sums, i, r) *= scale.x;
            sum_at(sums, i + 1, r) *= scale.y;
        }
    }
    if (MAY_HAND_OVER && slab.given.tiles) {
        if (first_row < n_row) {
            hand_over(sums, row < n_row, slab.given, first_token, first_row / TILE + warp, ceil_div(n_row, STEP));
        }
        return;
    }
    if (slab.epilogue.biases) {
        const float2 bias = ptx::load_pair(reinterpret_cast<const char *>(slab.epilogue.biases + row), row < n_row);
        SSD_UNROLL
        for (int i = 0; i < N / 2; ++i) {
            sum_at(sums, i, 0) += bias.x;
            sum_at(sums, i, 1) += bias.y;
        }
    }
    if (slab.epilogue.residual) {
        char * line = reinterpret_cast<char *>(const_cast<float *>(slab.epilogue.residual) + first);
        SSD_UNROLL
        for (int i = 0; i < N / 2; line = next(line, i++)) {
            const float2 residual = ptx::load_pair(line, token_at(i) < n_token);
            sum_at(sums, i, 0) += residual.x;
            sum_at(sums, i, 1) += residual.y;
        }
    }
    char * line = reinterpret_cast<char *>(slab.epilogue.out + first);
    SSD_UNROLL
    for (int i = 0; i < N / 2; line = next(line, i++)) {
        ptx::store_pair(line, sum_at(sums, i, 0), sum_at(sums, i, 1), token_at(i) < n_token);
    }
}

} // namespace gemm

namespace grouped {

constexpr int BATCH = 8; // of a thread's assignments, whose loads are in flight together

// raw = output(scale sums + bias). `row` is the first of the thread's among the weights, and `column` among the
// outputs.
template <int N>
SSD_DEVICE void store(const float (&sums)[N], const Schedule & job, const TokenTile & tile, int row, int column) {
    const Epilogue & e = job.epilogue;
    const bool is_real = row < job.weights.n_row && tile.expert < job.routing.n_expert;
    const float scale = is_real && e.scales ? e.scales[tile.expert] : 1;
    const float * const biases = is_real && e.biases ? e.biases + tile.expert * e.bias_stride + row : nullptr;
    const float2 bias = biases ? float2{biases[0], biases[1]} : float2{};
    const int n_own = column < job.out_pitch() ? tile.count - lane() % 4 * 2 : 0;
    const int bytes = e.output == Output::F32 ? 4 : 2;
    char * const out = reinterpret_cast<char *>(e.raw) + column * bytes;

    SSD_UNROLL
    for (int first = 0; first < N / 2 && token_at(first) < tile.count; first += BATCH) {
        char * to[BATCH] = {};
        float2 values[BATCH] = {};
        const auto for_each = [&](auto use) {
            SSD_UNROLL
            for (int i = 0; i < BATCH && first + i < N / 2; ++i) {
                use(to[i], values[i], first + i, token_at(first + i) < n_own);
            }
        };
        for_each([&](char *& line, float2, int i, bool) {
            line = ptx::advance(out, job.out_pitch() * bytes, job.assignment(tile, token_at(i) + lane() % 4 * 2));
        });
        for_each([&](char *&, float2 & v, int i, bool) {
            v = {fmaf(sum_at(sums, i, 0), scale, bias.x), fmaf(sum_at(sums, i, 1), scale, bias.y)};
            v = is_real ? v : float2{};
        });
        if (e.output == Output::F32) {
            for_each([](char * line, float2 v, int, bool wanted) { ptx::store_pair(line, v.x, v.y, wanted); });
            continue;
        }
        if (e.output == Output::SQUARED_RELU) {
            for_each([](char *, float2 & v, int, bool) { v = {squared_relu(v.x), squared_relu(v.y)}; });
        } else if (e.output == Output::GATE && e.glu.is_swiglu()) {
            for_each([](char *, float2 & v, int, bool) { v = {silu(v.x), silu(v.y)}; });
        } else if (e.output == Output::GATE) {
            for_each([&](char *, float2 & v, int, bool) { v = {of_gate(e.glu, v.x), of_gate(e.glu, v.y)}; });
        } else if (e.output == Output::GATED) {
            if (!e.glu.is_swiglu()) {
                for_each([&](char *, float2 & v, int, bool) { v = {of_up(e.glu, v.x), of_up(e.glu, v.y)}; });
            }
            for_each([](char * line, float2 & v, int, bool wanted) {
                const float2 gate = from_bf16(ptx::load_word(line, wanted));
                v = {v.x * gate.x, v.y * gate.y};
            });
        }
        for_each([](char * line, float2 v, int, bool wanted) {
            ptx::store_word(line, round_pair<GGML_SSD_BF16>(v.x, v.y), wanted);
        });
    }
}

} // namespace grouped
} // namespace ssd::matmul
