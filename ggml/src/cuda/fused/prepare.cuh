// The fused path's first kernel does what the heads of a group share. For each chunk and group, one block scales B and
// C, rounds them into the layout that the tensor cores read, and computes C B^T from split operands.
//
// Four warps take 16 tokens of C each, and four take B, which they pass on through shared memory.

#pragma once

#include "common/history.h"
#include "cuda/decay.cuh"
#include "cuda/fused/launch.cuh"
#include "cuda/launching.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/scales.cuh"

namespace ssd::cuda::fused {

constexpr int PREPARE_THREADS = 2 * CHUNK_TILES * WARP;

// Loads this lane's two tokens, `token` and `token + 2`. Those from `end` on are zero.
template <int N>
SSD_DEVICE void load_tokens(Tile (&tiles)[N], const ggml_ssd_rows & rows, const Sequence & seq, int token, int end, int column) {
    SSD_UNROLL for (int r = 0; r < 2; ++r) {
        const int64_t offset = seq.offset(rows, token + 2 * r) + column;
        if (token + 2 * r >= end) {
            SSD_UNROLL for (int k = 0; k < N; ++k) { tiles[k].set_row(r, {}); }
        } else if (has_aligned_floats(rows)) {
            const float * row = static_cast<const float *>(rows.data) + offset;
            SSD_UNROLL for (int k = 0; k < N; ++k) { tiles[k].set_row(r, Quad::at(row + k * TILE)); }
        } else {
            SSD_UNROLL for (int k = 0; k < N; ++k) { tiles[k].set_row(r, load_values(rows, offset + k * TILE)); }
        }
    }
}

// The same through the convolution.
template <bool NEAR_START, int N>
SSD_DEVICE void convolve_tokens(Tile (&tiles)[N], const ggml_ssd_rows & rows, const Convolution & conv,
                                const Sequence & seq, int token, int end, int column) {
    constexpr int SPAN = CONV_WIDTH + 2;
    SSD_UNROLL for (int k = 0; k < N; ++k) {
        const int channel = column + k * TILE;
        Quad raw[SPAN];
        SSD_UNROLL for (int i = 0; i < SPAN; ++i) {
            const int t = lesser(token - CONV_HISTORY + i, end - 1);
            if (NEAR_START && t < 0) {
                SSD_UNROLL for (int j = 0; j < 4; ++j) { raw[i].v[j] = conv.before_start(seq.index, t, channel + j); }
            } else {
                raw[i] = Quad::at(static_cast<const float *>(rows.data) + seq.offset(rows, t) + channel);
            }
        }
        const Quad bias = Quad::at(conv.bias + channel);
        tiles[k] = make_tile([&](int r, int j) {
            const Quad weights = Quad::at(conv.weights + (channel + j) * CONV_WIDTH);
            float sum = bias[j];
            SSD_UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) { sum = fmaf(weights[tap], raw[2 * r + tap][j], sum); }
            return token + 2 * r < end ? silu(sum) : 0.0f;
        });
    }
}

template <int D_STATE, int TERMS>
__global__ void __launch_bounds__(PREPARE_THREADS, D_STATE > 128 ? 1 : 2)
    prepare_kernel(const __grid_constant__ Launch launch, float * staged_history) {
    constexpr Layout LAYOUT{D_STATE, TERMS};
    constexpr int STATE_TILES = D_STATE / TILE;
    constexpr int MATRIX = LAYOUT.matrix_bytes();
    extern __shared__ __align__(128) char shared[]; // B in two terms

    ptx::release_next_launch();
    const ScanProblem & p = launch.problem;
    const int number = launch.segment.begin + blockIdx.x;
    const int group = blockIdx.y;
    if (number >= launch.segment.end) {
        const int64_t i = (int64_t(number - launch.segment.end) * gridDim.y + group) * PREPARE_THREADS + threadIdx.x;
        if (i < int64_t(p.n_seq) * p.n_channel()) {
            stage_history(p, int(i / p.n_channel()), int(i % p.n_channel()), staged_history);
        }
        return;
    }
    const Sequence seq = launch.chunking.owner(number);
    if (number < seq.first_chunk || number >= seq.first_chunk + seq.n_chunk) {
        return;
    }
    const Chunk chunk = seq.chunk(number - seq.first_chunk);
    char * const record = launch.record(number, group, LAYOUT.record_bytes());

    const bool is_C = warp() >= CHUNK_TILES;
    const int tile = warp() % CHUNK_TILES;
    const ggml_ssd_rows & rows = is_C ? p.C : p.B;
    const int token = chunk.start + tile * TILE + token_of_row(0), end = chunk.start + chunk.n_token;
    const int column = group * D_STATE + lane_column();

    Tile values[STATE_TILES];
    if (!p.is_mixer()) {
        load_tokens(values, rows, seq, token, end, column);
    } else if (const Convolution conv = is_C ? p.conv_C() : p.conv_B(); chunk.start + tile * TILE < CONV_HISTORY || end <= CONV_HISTORY) {
        convolve_tokens<true>(values, rows, conv, seq, token, end, column);
    } else {
        convolve_tokens<false>(values, rows, conv, seq, token, end, column);
    }

    Scale scale[2];
    Fragment<2> split[STATE_TILES];
    scale_and_round(split, values, scale, BC_RANGE);
    if (lane_column() == 0) {
        float * scales = reinterpret_cast<float *>(record + LAYOUT.scales_offset()) + is_C * CHUNK + tile * TILE;
        SSD_UNROLL for (int r = 0; r < 2; ++r) { scales[token_of_row(r)] = scale[r].value(); }
    }
    SSD_UNROLL for (int k = 0; k < STATE_TILES; ++k) {
        Fragment<TERMS> rounded;
        memcpy(&rounded, &split[k], sizeof rounded);
        if (is_C) {
            rounded.store_operand(record + TERMS * MATRIX + (k * CHUNK_TILES + tile) * OPERAND_TILE_BYTES, MATRIX);
        } else {
            const int offset = (tile * STATE_TILES + k) * OPERAND_TILE_BYTES;
            split[k].store_operand(shared + offset, MATRIX);
            rounded.store_operand_transposed(record + offset, MATRIX);
        }
    }
    __syncthreads();

    for (int source = 0; is_C && source <= tile; ++source) {
        Tile halves[2] = {}; // two chains of products, which overlap
        SSD_UNROLL for (int k = 0; k < STATE_TILES; ++k) {
            const uint32_t B = ptx::shared_address(shared) + (source * STATE_TILES + k) * OPERAND_TILE_BYTES;
            multiply_add(halves[k % 2], split[k], B, MATRIX);
        }
        constexpr float FACTOR = gram_factor(D_STATE);
        const Tile gram = make_tile([&](int r, int j) { return (halves[0](r, j) + halves[1](r, j)) * FACTOR; });
        float * out = reinterpret_cast<float *>(record + LAYOUT.gram_offset()) + causal_index<CHUNK_TILES>(source, tile) * TILE_SIZE;
        SSD_UNROLL for (int r = 0; r < 2; ++r) { gram.row(r).store(out + (r * WARP + lane()) * 4); }
    }
}

template <int D_STATE> void prepare(const Launch & launch, int n_term, float * staged_history, cudaStream_t stream) {
    const ScanProblem & p = launch.problem;
    const int64_t n_staged = staged_history ? int64_t(p.n_seq) * p.n_channel() : 0;
    const dim3 grid(launch.segment.end - launch.segment.begin + ceil_div(n_staged, p.n_group * PREPARE_THREADS), p.n_group);
    const Grid config{grid, PREPARE_THREADS, 2 * Layout{D_STATE, 1}.matrix_bytes(), stream};
    if (n_term == 1) {
        config.run(prepare_kernel<D_STATE, 1>, launch, staged_history);
    } else if constexpr (has_strict(D_STATE)) {
        config.run(prepare_kernel<D_STATE, 2>, launch, staged_history);
    }
}

} // namespace ssd::cuda::fused
