// The gemm path's two kernels that read x. In both a block takes one head of one chunk of 128 tokens, and a warp takes
// 16 channels at a time as the rows of its tiles.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/scales.cuh"
#include "ops/mamba2/scan/cuda/decay.cuh"
#include "ops/mamba2/scan/cuda/gemm/launch.cuh"

namespace ssd::cuda::gemm {

struct HeadChunk {
    Sequence seq;
    Chunk chunk;
    int head;
    int64_t head_index, group_index; // in the segment's arrays

    // False in a gap. Otherwise fills in the decays, for the whole block.
    SSD_DEVICE bool begin(const Launch & launch, LogDecays<CHUNK> * log_decays, TokenFactors<CHUNK> & factors) {
        const ScanProblem & p = launch.problem;
        if (!launch.find(blockIdx.y, seq, chunk)) {
            return false;
        }
        head = blockIdx.x;
        head_index = int64_t(blockIdx.y) * p.n_head + head;
        group_index = head_index / p.heads_per_group();
        if (warp() == 0) {
            const int64_t own = group_index * CHUNK + Decays<CHUNK>::token(0);
            const Quad B_scales = Quad::at(launch.at<float>(launch.layout.B_scales) + own);
            const Quad C_scales = Quad::at(launch.at<float>(launch.layout.C_scales) + own);
            const Decays<CHUNK> decays(Decays<CHUNK>::load(p, seq, chunk, head), chunk.n_token, p.A[head], 0);
            factors.set(decays, B_scales.v, C_scales.v);
            if (log_decays) {
                log_decays->set(decays);
            }
        }
        __syncthreads();
        return true;
    }

    SSD_DEVICE static int channel(int first, int r) { return first + lane_row() + 8 * r; }

    // The offset of element (r, j) of tile i in x or y, or false where that is padding.
    SSD_DEVICE bool locate(const ScanProblem & p, const ggml_ssd_rows & rows, int first, int i, int r, int j,
                           int64_t & offset) const {
        const int token = i * TILE + lane_column() + j;
        offset = seq.offset(rows, chunk.start + token) + head * p.head_dim + channel(first, r);
        return token < chunk.n_token && channel(first, r) < p.head_dim;
    }

    // x diag(factors)
    SSD_DEVICE void load(Tile (&tiles)[CHUNK_TILES], const ScanProblem & p, int first, const float * factors) const {
        const auto load_with = [&](auto read) {
            SSD_UNROLL
            for (int i = 0; i < CHUNK_TILES; ++i) {
                tiles[i] = make_tile([&](int r, int j) {
                    int64_t offset;
                    return locate(p, p.x, first, i, r, j, offset) ? read(offset) : 0.0f;
                });
            }
        };
        if (p.x.type == GGML_SSD_F32) {
            load_with([&](int64_t offset) { return static_cast<const float *>(p.x.data)[offset]; });
        } else {
            load_with([&](int64_t offset) { return load_value(p.x, offset); });
        }
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            tiles[i] = scale_columns(tiles[i], factors + i * TILE);
        }
    }
};

// Writes v = x diag(d, decayed to the chunk's end), the left operand of the chunk's state.
template <int TERMS>
__global__ void __launch_bounds__(MAX_WARPS * WARP, 2) inputs_kernel(const __grid_constant__ Launch launch) {
    __shared__ TokenFactors<CHUNK> factors;
    const Layout & layout = launch.layout;
    HeadChunk work;
    if (!work.begin(launch, nullptr, factors)) {
        return;
    }
    if (threadIdx.x == 0) {
        launch.at<float>(layout.decays)[work.head_index] = factors.chunk_decay();
    }
    for (int first = warp() * TILE; first < layout.head_dim; first += blockDim.x / WARP * TILE) {
        Tile v[CHUNK_TILES];
        work.load(v, launch.problem, first, factors.v);
        const float bound[2] = {sum_of_magnitudes(v, 0), sum_of_magnitudes(v, 1)};
        Fragment<TERMS> rounded[CHUNK_TILES];
        round_rows(rounded, v, {Scale(bound[0]), Scale(bound[1])}, U_RANGE);
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const int64_t row = work.head_index * layout.head_dim + work.channel(first, r);
            if (lane_column() == 0) {
                launch.at<float>(layout.input_bounds)[row] = bound[r];
            }
            SSD_UNROLL
            for (int term = 0; term < TERMS; ++term) {
                __half * out =
                    launch.at<__half>(layout.operand) + term * layout.term_size + row * CHUNK + lane_column();
                SSD_UNROLL
                for (int i = 0; i < CHUNK_TILES; ++i) {
                    *reinterpret_cast<uint2 *>(out + i * TILE) = {rounded[i].word[term][r],
                                                                  rounded[i].word[term][2 + r]};
                }
            }
        }
    }
}

// y = (state C^T) diag(decay from the start) + u masked^T. cuBLAS has made the first product and C B^T. The masked
// matrix exists only in shared memory.
template <int TERMS>
__global__ void __launch_bounds__(MAX_WARPS * WARP, 3 - TERMS) outputs_kernel(const __grid_constant__ Launch launch) {
    constexpr int MASKED_BYTES = causal_tiles(CHUNK) * OPERAND_TILE_BYTES;
    __shared__ __align__(128) char masked[TERMS * MASKED_BYTES];
    __shared__ LogDecays<CHUNK> log_decays;
    __shared__ TokenFactors<CHUNK> factors;
    const ScanProblem & p = launch.problem;
    const Layout & layout = launch.layout;
    const int n_warp = blockDim.x / WARP;
    HeadChunk work;
    if (!work.begin(launch, &log_decays, factors)) {
        return;
    }

    const float * gram = launch.at<float>(layout.gram) + work.group_index * CHUNK * CHUNK;
#pragma unroll 4
    for (int index = warp(); index < causal_tiles(CHUNK); index += n_warp) {
        const CausalTile where = causal_tile<CHUNK_TILES>(index);
        Tile tile;
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            tile.set_row(r, Quad::at(gram + (where.target * TILE + token_of_row(r)) * CHUNK + where.source * TILE +
                                     lane_column()));
        }
        Fragment<TERMS>(log_decays.mask(tile, where)).store_operand(masked + index * OPERAND_TILE_BYTES, MASKED_BYTES);
    }
    __syncthreads();

    for (int first = warp() * TILE; first < layout.head_dim; first += n_warp * TILE) {
        Tile u[CHUNK_TILES];
        work.load(u, p, first, factors.u);
        Scale u_scale[2];
        Fragment<TERMS> rounded[CHUNK_TILES];
        scale_and_round(rounded, u, u_scale, U_RANGE);

        const float * carried_rows[2];
        float carried_unit[2], within_unit[2];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const int64_t row = work.head_index * layout.head_dim + work.channel(first, r);
            carried_rows[r] = launch.at<float>(layout.product) + row * CHUNK + lane_column();
            carried_unit[r] = launch.at<float>(layout.state_scales)[row] * Y_UNIT;
            within_unit[r] = u_scale[r].value() * (Y_UNIT * gram_excess(p.d_state));
        }
        Tile carried[CHUNK_TILES];
        SSD_UNROLL
        for (int i = 0; i < 2 * CHUNK_TILES; ++i) {
            carried[i / 2].set_row(i % 2, Quad::at(carried_rows[i % 2] + i / 2 * TILE));
        }

        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            Tile within = {};
            SSD_UNROLL
            for (int k = 0; k <= i; ++k) {
                const uint32_t operand =
                    ptx::shared_address(masked) + causal_index<CHUNK_TILES>(k, i) * OPERAND_TILE_BYTES;
                multiply_add(within, rounded[k], operand, MASKED_BYTES);
            }
            const Tile y = factors.output(i, carried[i], carried_unit, within, within_unit);
            SSD_UNROLL
            for (int e = 0; e < 8; ++e) {
                if (int64_t offset; work.locate(p, p.y, first, i, e / 4, e % 4, offset)) {
                    store_value(p.y, offset, y(e / 4, e % 4));
                }
            }
        }
    }
}

} // namespace ssd::cuda::gemm
