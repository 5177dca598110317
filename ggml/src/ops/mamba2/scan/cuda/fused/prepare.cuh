// The fused path's first kernel does what the heads of a group share. For each chunk and group, one block scales B and
// C, rounds them into the layout that the tensor cores read, and computes C B^T from split operands.
//
// Four warps take 16 tokens of C each, and four take B, which they pass on through shared memory.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/scales.cuh"
#include "ops/mamba2/scan/cuda/decay.cuh"
#include "ops/mamba2/scan/cuda/fused/launch.cuh"
#include "ops/mamba2/scan/history.h"
#include "runtime/cuda/launching.h"

namespace ssd::cuda::fused {

static_assert(PREPARE_THREADS == 2 * CHUNK_TILES * WARP);
constexpr int STRIP_WIDTH = 4 * WARP;
constexpr int STRIP_PITCH = STRIP_WIDTH + TILE; // so that a tile's loads hit every bank

// Loads this lane's two tokens, `token` and `token + 2`. Those from `end` on are zero.
template <int N>
SSD_DEVICE void load_tokens(Tile (&tiles)[N], const ggml_ssd_rows & rows, const Sequence & seq, int token, int end,
                            int column) {
    if (__builtin_expect(is_plain(rows), true)) {
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const float * row = static_cast<const float *>(rows.data) + seq.offset(rows, token + 2 * r) + column;
            SSD_UNROLL
            for (int k = 0; k < N; ++k) {
                tiles[k].set_row(r, token + 2 * r < end ? Quad::at(row + k * TILE) : Quad{});
            }
        }
        return;
    }
    if (is_plain(rows, GGML_SSD_BF16)) {
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const uint16_t * row = static_cast<const uint16_t *>(rows.data) + seq.offset(rows, token + 2 * r) + column;
            SSD_UNROLL
            for (int k = 0; k < N; ++k) {
                const uint2 pairs = token + 2 * r < end ? *reinterpret_cast<const uint2 *>(row + k * TILE) : uint2{};
                const float2 low = from_bf16(pairs.x), high = from_bf16(pairs.y);
                tiles[k].set_row(r, {{low.x, low.y, high.x, high.y}});
            }
        }
        return;
    }
    Quad quads[2 * N]; // in local memory
#pragma unroll 4
    for (int i = 0; i < 2 * N; ++i) {
        const int t = token + i / N * 2;
        quads[i] = t < end ? load_values(rows, seq.offset(rows, t) + column + i % N * TILE) : Quad{};
    }
    SSD_UNROLL
    for (int i = 0; i < 2 * N; ++i) {
        tiles[i % N].set_row(i / N, quads[i]);
    }
}

// A warp's 16 tokens from `first` on, through the convolution. A lane takes four channels down all the tokens, so that
// it reads each value once, and `strip` turns the results into tiles.
template <int N>
SSD_DEVICE void convolve_tokens(Tile (&tiles)[N], const ggml_ssd_rows & rows, const Convolution & conv,
                                const Sequence & seq, int first, int end, int column, float * strip) {
    constexpr int STRIP_TILES = STRIP_WIDTH / TILE;
    SSD_UNROLL
    for (int k0 = 0; k0 < N; k0 += STRIP_TILES) {
        const int channel = column + lesser(k0 * TILE + 4 * lane(), N * TILE - 4);
        char * const own = reinterpret_cast<char *>(static_cast<float *>(rows.data) + seq.offset(rows, 0) + channel);
        Quad raw[CONV_HISTORY + TILE], weights[4];
        SSD_UNROLL
        for (int i = 0; i < CONV_HISTORY + TILE; ++i) {
            const int t =
                lesser(i < CONV_HISTORY ? greater(first - CONV_HISTORY + i, 0) : first - CONV_HISTORY + i, end - 1);
            raw[i] = Quad::at(reinterpret_cast<float *>(ptx::advance(own, int(rows.stride_token) * 4, t)));
        }
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            weights[j] = Quad::at(conv.weights + (channel + j) * CONV_WIDTH);
        }
        const Quad bias = Quad::at(conv.bias + channel);
        if (first < CONV_HISTORY) {
            SSD_UNROLL
            for (int i = 0; i < 4 * CONV_HISTORY; ++i) {
                if (const int t = first - CONV_HISTORY + i / 4; t < 0) {
                    raw[i / 4].v[i % 4] = conv.before_start(seq.index, t, channel + i % 4);
                }
            }
        }
        __syncwarp();
        SSD_UNROLL
        for (int t = 0; t < TILE; ++t) {
            Quad sum = bias;
            SSD_UNROLL
            for (int j = 0; j < 4; ++j) {
                SSD_UNROLL
                for (int tap = 0; tap < CONV_WIDTH; ++tap) {
                    sum.v[j] = fmaf(weights[j][tap], raw[t + tap][j], sum[j]);
                }
                sum.v[j] = silu(sum[j]);
            }
            sum.store(strip + t * STRIP_PITCH + 4 * lane());
        }
        __syncwarp();
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const float * row = strip + token_of_row(r) * STRIP_PITCH + lane_column();
            SSD_UNROLL
            for (int k = k0; k < lesser(k0 + STRIP_TILES, N); ++k) {
                tiles[k].set_row(r, first + token_of_row(r) < end ? Quad::at(row + (k - k0) * TILE) : Quad{});
            }
        }
    }
}

template <int D_STATE, int TERMS, bool MIXER>
SSD_DEVICE void prepare_record(const Launch & launch, int number, int group) {
    constexpr Layout LAYOUT{D_STATE, TERMS};
    constexpr int STATE_TILES = D_STATE / TILE;
    constexpr int MATRIX = LAYOUT.matrix_bytes();
    extern __shared__ __align__(128) char shared[]; // a mixer's strips, and then B in two terms

    const ScanProblem & p = launch.problem;
    const Sequence seq = launch.chunking.owner(number);
    if (number < seq.first_chunk || number >= seq.first_chunk + seq.n_chunk) {
        return;
    }
    const Chunk chunk = seq.chunk(number - seq.first_chunk);
    char * const record = launch.record(number, group, LAYOUT.record_bytes());

    const bool is_C = warp() >= CHUNK_TILES;
    const int tile = warp() % CHUNK_TILES;
    const ggml_ssd_rows & rows = is_C ? p.C : p.B;
    const int first = chunk.start + tile * TILE, end = chunk.start + chunk.n_token;

    Tile values[STATE_TILES];
    if constexpr (MIXER) {
        const Convolution conv = p.conv.from_channel(p.n_head * p.head_dim + is_C * p.n_group * D_STATE);
        convolve_tokens(values, rows, conv, seq, first, end, group * D_STATE,
                        reinterpret_cast<float *>(shared) + warp() * TILE * STRIP_PITCH);
        __syncthreads();
    } else {
        load_tokens(values, rows, seq, first + token_of_row(0), end, group * D_STATE + lane_column());
    }

    Scale scale[2];
    Fragment<2> split[STATE_TILES];
    scale_and_round(split, values, scale, BC_RANGE);
    if (lane_column() == 0) {
        float * scales = reinterpret_cast<float *>(record + LAYOUT.scales_offset()); // [token / 2][B, C][token % 2]
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const int token = tile * TILE + token_of_row(r);
            scales[token / 2 * 4 + is_C * 2 + token % 2] = scale[r].value();
        }
    }
    SSD_UNROLL
    for (int k = 0; k < STATE_TILES; ++k) {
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
        SSD_UNROLL
        for (int k = 0; k < STATE_TILES; ++k) {
            const uint32_t B = ptx::shared_address(shared) + (source * STATE_TILES + k) * OPERAND_TILE_BYTES;
            multiply_add(halves[k % 2], split[k], B, MATRIX);
        }
        constexpr float FACTOR = gram_factor(D_STATE);
        const Tile gram = make_tile([&](int r, int j) { return (halves[0](r, j) + halves[1](r, j)) * FACTOR; });
        float * out = reinterpret_cast<float *>(record + LAYOUT.gram_offset()) +
                      causal_index<CHUNK_TILES>(source, tile) * TILE_SIZE;
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            gram.row(r).store(out + (r * WARP + lane()) * 4);
        }
    }
}

template <int D_STATE, int TERMS, bool MIXER>
__global__ void __launch_bounds__(PREPARE_THREADS, D_STATE > 128 ? 1 : 2)
    prepare_kernel(const __grid_constant__ Launch launch, int n_item, float * staged_history) {
    const ScanProblem & p = launch.problem;
    const bool signals = launch.shape.n_preparer > 0;
    if (signals) {
        // The main kernel cannot start before every block has cleared its flags.
        for (int item = blockIdx.x + threadIdx.x * gridDim.x; item < n_item; item += PREPARE_THREADS * gridDim.x) {
            launch.flags[item] = 0;
        }
        __threadfence();
        __syncthreads();
    }
    ptx::release_next_launch();

    for (int item = blockIdx.x; item < n_item; item += gridDim.x) {
        const int record = item - launch.n_history_item;
        if (!MIXER || record >= 0) {
            prepare_record<D_STATE, TERMS, MIXER>(launch, launch.segment.begin + record / p.n_group,
                                                  record % p.n_group);
        } else if (const int64_t i = int64_t(item) * PREPARE_THREADS + threadIdx.x;
                   i < int64_t(p.n_seq) * p.n_channel()) {
            stage_history(p, int(i / p.n_channel()), int(i % p.n_channel()), staged_history);
        }
        if (signals) {
            __syncthreads();
            ptx::store_release(launch.flags + item, 1, threadIdx.x == 0);
        }
    }
}

// The history's items go to `staged_history`.
template <int D_STATE> void prepare(const Launch & launch, int n_term, float * staged_history, cudaStream_t stream) {
    const ScanProblem & p = launch.problem;
    const int n_item = launch.n_history_item + (launch.segment.end - launch.segment.begin) * p.n_group;
    const dim3 grid(launch.shape.n_preparer ? lesser(launch.shape.n_preparer, n_item) : n_item);
    const int strip_bytes = p.is_mixer() ? 2 * CHUNK * STRIP_PITCH * 4 : 0;
    const Grid config{grid, PREPARE_THREADS, greater(2 * Layout{D_STATE, 1}.matrix_bytes(), strip_bytes), stream};
    if (n_term == 1) {
        config.run(p.is_mixer() ? prepare_kernel<D_STATE, 1, true> : prepare_kernel<D_STATE, 1, false>, launch, n_item,
                   staged_history);
    } else if constexpr (has_strict(D_STATE)) {
        config.run(p.is_mixer() ? prepare_kernel<D_STATE, 2, true> : prepare_kernel<D_STATE, 2, false>, launch, n_item,
                   staged_history);
    }
}

} // namespace ssd::cuda::fused
