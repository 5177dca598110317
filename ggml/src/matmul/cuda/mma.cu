// out = epilogue(operands weights^T), for a prompt's quantized weights in F16 on mma.sync.
//
// A step is two panels of operands, which have a stage each. A thread decodes its four rows' weights of the step as the
// first panel begins, so one stage of raw weights is enough: the next step's arrive during the second.

#include "matmul/cuda/engines.cuh"
#include "matmul/cuda/loader.cuh"
#include "matmul/cuda/wide_tiles.cuh"

namespace ssd::matmul::gemm {
namespace {

using Engine = Mma<GGML_SSD_F16>;

constexpr int THREADS = CONSUMER_WARPS * WARP;
constexpr int PANEL_BYTES = WIDE_TOKENS * LINE_BYTES, RAW = 2 * PANEL_BYTES;
template <class Format> constexpr int SPARE = RAW + row_place(BLOCK_ROWS, Loader<Format>::UNITS);

template <class Format, int TOKENS>
SSD_DEVICE void multiply(WarpSums<TOKENS / 2> & sums, const Slab & slab, const Blocks & schedule, const Run & run) {
    constexpr int UNITS = Loader<Format>::UNITS, PRODUCTS = STEP_PRODUCTS / 2; // of a panel
    constexpr int PART_BYTES = TILE_TOKENS * LINE_BYTES, ROW_WARPS = BLOCK_ROWS / (2 * TILE);
    const Weights & w = slab.weights;
    const uint32_t base = ptx::shared_address(dynamic_shared());
    const char * const tokens = slab.at<char>(slab.layout.activations) +
                                tiled_offset(schedule.first_token(run.tile), 0, 0, schedule.n_step) + threadIdx.x * 16;
    const auto copy_panel = [&](int step, int half) {
        SSD_UNROLL
        for (int part = 0; part < TOKENS / TILE_TOKENS; ++part) {
            const char * const from = tokens + int64_t((part * schedule.n_step + step) * 2 + half) * PART_BYTES;
            SSD_UNROLL
            for (int i = 0; i < PART_BYTES; i += THREADS * 16) {
                ptx::copy_async(base + half * PANEL_BYTES + part * PART_BYTES + i + threadIdx.x * 16, from + i);
            }
        }
        if (half == 0) {
            Loader<Format>::template load_rows<BLOCK_ROWS, THREADS>(base + RAW, w, schedule.first_row(run.tile),
                                                                    threadIdx.x, step);
        }
        ptx::copy_commit();
    };

    const int role = warp(), own_row = role % ROW_WARPS * 2 * TILE + 2 * lane_row();
    const uint32_t line = base + (role / ROW_WARPS * TOKENS / 2 + lane() / TILE * 8 + lane() % 8) * LINE_BYTES;
    copy_panel(run.begin, 0);
#pragma unroll 1
    for (int step = run.begin; step < run.end; ++step) {
        Left<Format, Engine, Encoding::F16_TILES> lefts[2];
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            ptx::copy_wait<0>();
            __syncthreads();
            // Each scheduler has a warp that multiplies while its other one copies.
            const auto copy_next = [&](bool is_late) {
                if (is_late == (role >= ROW_WARPS) && step + half < run.end) {
                    copy_panel(step + half, 1 - half);
                }
            };
            copy_next(false);
            SSD_UNROLL
            for (int i = 0; i < 4 && half == 0; ++i) { // a block's first row is aligned
                const int row = own_row + i / 2 * TILE + i % 2;
                lefts[i / 2].decode(i % 2, w, dynamic_shared() + RAW + row_place(row, UNITS),
                                    row * uint32_t(w.row_bytes), step);
            }
            SSD_UNROLL
            for (int k = 0; k < PRODUCTS; ++k) {
                uint32_t words[2][4], right[4];
                lefts[0].get(words[0], half * PRODUCTS + k);
                lefts[1].get(words[1], half * PRODUCTS + k);
                const uint32_t piece = line + half * PANEL_BYTES + swizzled(lane(), 2 * k + lane() / 8 % 2);
                SSD_UNROLL
                for (int first = 0; first < TOKENS / 2; first += TILE) {
                    ptx::load_matrices(right, piece + first * LINE_BYTES);
                    Engine::multiply(sums[0] + first / 2, words[0], right);
                    Engine::multiply(sums[1] + first / 2, words[1], right);
                }
                if (k == 0) {
                    copy_next(true);
                }
            }
        }
    }
}

template <class Format, int TOKENS>
__global__ void __launch_bounds__(THREADS, 1)
    mma_kernel([[maybe_unused]] const __grid_constant__ Slab slab, [[maybe_unused]] Blocks schedule) {
    if constexpr (Engine::IS_COMPILED && TOKENS > 0) {
        int & spare = *reinterpret_cast<int *>(dynamic_shared() + SPARE<Format>);
        take_runs<TOKENS>(slab, schedule, spare,
                          [&](auto & sums, const Run & run) { multiply<Format, TOKENS>(sums, slab, schedule, run); });
    }
}

} // namespace

void multiply_mma(const Slab & slab) {
    const Blocks schedule = Blocks::of(slab);
    with_format<&WeightFormat::is_scalar_quantized>(slab.weights.type, [&](auto format) {
        using Format = decltype(format);
        slab.grid(schedule.tiling.n_cluster, THREADS, SPARE<Format> + 16)
            .run(schedule.tiling.tokens == WIDE_TOKENS ? mma_kernel<Format, WIDE_TOKENS>
                                                       : mma_kernel<Format, TILE_TOKENS>,
                 slab, schedule);
    });
}

} // namespace ssd::matmul::gemm
