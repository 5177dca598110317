// out = token_scales (operands weights^T) row_scales + residual, in E4M3 on mma.sync m16n8k32, for Ada and later cards.
//
// A block takes 128 tokens and 128 rows in steps of 128 columns, through two buffers. Each of its eight warps has 64
// tokens as the left operand and 32 rows as the right. One ldmatrix.x4 loads a left operand, or two right ones.

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "matmul/cuda/engines.cuh"
#include "matmul/cuda/slab.h"

namespace ssd::matmul::gemm {
namespace {

using Engine = Mma<GGML_SSD_E4M3>;

constexpr int SIDE = TILE_TOKENS, THREADS = 8 * WARP;
constexpr int OPERAND_BYTES = SIDE * STEP, BUFFER_BYTES = 2 * OPERAND_BYTES;

// A line is one token's or row's step.
SSD_DEVICE constexpr int place(int line, int unit) { return line * STEP + swizzled(line, unit); }

SSD_DEVICE void fetch(char * to, const char * lines, int n_line, int n_column, int step) {
    const int unit = threadIdx.x % 8, line = threadIdx.x / 8, column = step * STEP + unit * 16;
    const char * from = lines + line * n_column + column;
    SSD_UNROLL
    for (int i = 0; i < SIDE; i += THREADS / 8) {
        ptx::copy_async(ptx::shared_address(to) + i * STEP + place(line, unit), from,
                        line + i < n_line && column < n_column);
        from += THREADS / 8 * n_column;
    }
}

// Four matrices of 8 lines by 16 bytes. Matrix m starts at line `line + 8 (m >> LINE_BIT & 1)`, and the other bit of m
// chooses its unit.
template <bool LDMATRIX, int LINE_BIT>
SSD_DEVICE void load_operand(uint32_t (&words)[4], const char * operand, int line, int unit) {
    const auto start = [&](int m, int row) {
        return operand + (line + 8 * (m >> LINE_BIT & 1)) * STEP + place(row, unit + (m >> (1 - LINE_BIT) & 1));
    };
    if constexpr (LDMATRIX) {
        ptx::load_matrices(words, ptx::shared_address(start(lane() / 8, lane() % 8)));
    } else {
        SSD_UNROLL
        for (int m = 0; m < 4; ++m) {
            words[m] = *reinterpret_cast<const uint32_t *>(start(m, lane_row()) + lane_column());
        }
    }
}

template <bool LDMATRIX>
__global__ void __launch_bounds__(THREADS, 2)
    fp8_kernel([[maybe_unused]] const __grid_constant__ Slab slab, [[maybe_unused]] const char * weights) {
    if constexpr (Engine::IS_COMPILED && sizeof(LDMATRIX)) {
        char * const shared = dynamic_shared();
        const Weights & w = slab.weights;
        const int n_token_tile = ceil_div(slab.activations.n_token, SIDE), K = slab.weights.n_column;
        const int first_token = blockIdx.x % n_token_tile * SIDE, first_row = blockIdx.x / n_token_tile * SIDE;
        const int own_token = warp() % 2 * 64, own_row = warp() / 2 * 32;
        const auto fetch_step = [&](int step) {
            char * buffer = shared + step % 2 * BUFFER_BYTES;
            fetch(buffer, slab.at<char>(slab.layout.activations) + int64_t(first_token) * K,
                  slab.activations.n_token - first_token, K, step);
            fetch(buffer + OPERAND_BYTES, weights + int64_t(first_row) * K, w.n_row - first_row, K, step);
            ptx::copy_commit();
        };

        float sums[4][16] = {};
        fetch_step(0);
        for (int step = 0; step * STEP < K; ++step) {
            ptx::copy_wait<0>();
            __syncthreads();
            if ((step + 1) * STEP < K) {
                fetch_step(step + 1);
            }
            const char * buffer = shared + step % 2 * BUFFER_BYTES;
            SSD_UNROLL
            for (int unit = 0; unit < STEP / 16; unit += 2) {
                uint32_t right[2][4];
                SSD_UNROLL
                for (int n = 0; n < 2; ++n) {
                    load_operand<LDMATRIX, 1>(right[n], buffer + OPERAND_BYTES, own_row + n * TILE, unit);
                }
                SSD_UNROLL
                for (int m = 0; m < 4; ++m) {
                    uint32_t left[4];
                    load_operand<LDMATRIX, 0>(left, buffer, own_token + m * TILE, unit);
                    SSD_UNROLL
                    for (int n = 0; n < 2; ++n) {
                        Engine::multiply(sums[m] + 8 * n, left, right[n]);
                    }
                }
            }
        }

        SSD_UNROLL
        for (int i = 0; i < 8 * 4; ++i) {
            const int eight = i / 4, n = i % 4;
            const int token = first_token + own_token + eight * 8 + lane_row(),
                      row = first_row + own_row + n * 8 + lane() % 4 * 2;
            if (token < slab.activations.n_token && row < w.n_row) {
                const int64_t offset = token * slab.out_stride + row;
                const float * sum = sums[eight / 2] + 4 * n + eight % 2 * 2;
                const float scale = slab.at<float>(slab.layout.token_scales)[token];
                const float2 row_scale =
                    *reinterpret_cast<const float2 *>(slab.at<float>(slab.layout.row_scales) + row);
                const float2 residual = slab.epilogue.residual
                                            ? *reinterpret_cast<const float2 *>(slab.epilogue.residual + offset)
                                            : float2{};
                *reinterpret_cast<float2 *>(slab.epilogue.out + offset) = {
                    fmaf(sum[0] * row_scale.x, scale, residual.x), fmaf(sum[1] * row_scale.y, scale, residual.y)};
            }
        }
    }
}

} // namespace

void multiply_fp8(const Slab & slab, const char * weights) {
    slab.serial_grid(ceil_div(slab.activations.n_token, SIDE) * ceil_div(slab.weights.n_row, SIDE), THREADS,
                     2 * BUFFER_BYTES)
        .run(slab.path == Path::FP8_SCALAR ? fp8_kernel<false> : fp8_kernel<true>, slab, weights);
}

} // namespace ssd::matmul::gemm
