// The product of quantized weights on Hopper. Weights are wgmma's left operand, which may come from registers, so they
// are dequantized there and never written anywhere.
//
// A block takes 128 rows and 128 or 256 tokens, and shares its activations with the other block of its cluster. One
// warpgroup fetches. Two others take 64 rows each: while their products run, they decode the next operands.

#include "arch/ptx/wgmma.cuh"
#include "matmul/cuda/gemm/handover.cuh"
#include "matmul/cuda/gemm/stages.cuh"
#include "runtime/cuda/launching.h"

namespace ssd::matmul::gemm {
namespace {

constexpr int THREADS = CONSUMERS + WARP + WEIGHT_FETCHERS;
static_assert(BLOCK_ROWS == STEP && CONSUMER_WARPS == STRIPS, "a block hands over one step, and a warp one strip");

// A thread has two adjacent rows. Its sum 4n + 2r + j is row r, and token 8n + 2q + j.
template <class Format, int TOKENS> class Consumer {
    using Staged = WeightStage<Format>;
    using Sums = float[TOKENS / 2];
    static constexpr int PRODUCTS = STEP / 2 / TILE; // in half a step
    static constexpr int RUNNING = 3;                // products that may be unfinished while the next is decoded

  public:
    SSD_DEVICE Consumer(const Slab & slab, const Schedule & schedule, const Stages<Format, TOKENS> & stages, int warp)
        : slab(slab), schedule(schedule), stages(stages), warp(warp),
          own_row(slab.given.tiles ? row_in_strip(warp) : warp * TILE + lane_row() * 2) {}

    SSD_DEVICE void run(const Run & run) {
        Sums sums = {};
        multiply(sums, run);
        if (run.begin > 0) {
            FixUp(slab, schedule.own, warp).give(sums);
            return;
        }
        for (int cluster = schedule.own + 1;
             run.end < schedule.n_step && schedule.first_step(cluster) < (run.tile + 1) * schedule.n_step; ++cluster) {
            FixUp(slab, cluster, warp).add_to(sums);
        }
        store(sums, run.tile);
    }

  private:
    // A block's first row is aligned.
    SSD_DEVICE Codes<__half> decode(int r, int step) const {
        return StagedRow<Format>::template decode<__half>(
            stages.weights.stage() + Staged::place(own_row) + r * Staged::ROW_UNITS * 16,
            (own_row + r) * uint32_t(slab.weights.row_bytes), slab.weights.n_column, {step, lane() % 4, nullptr});
    }

    SSD_DEVICE static void release(uint32_t empty, bool wanted) {
        ptx::arrive_in_block(empty, lane(), wanted && lane() < CLUSTER);
    }

    SSD_DEVICE void multiply(Sums & sums, const Run & run) {
        uint32_t last_empty = 0; // the barrier that frees the last half's activations
        ptx::pin(sums);
        for (int step = run.begin; step < run.end; ++step) {
            stages.weights.await_full();
            const Codes<__half> codes[2] = {decode(0, step), decode(1, step)};
            SSD_UNROLL
            for (int half = 0; half < 2; ++half) {
                stages.activations.await_full();
                const uint64_t right = ptx::wgmma_swizzled_descriptor(ptx::shared_address(stages.activations.stage()));
                // Each product is a group of its own. In a larger one, ptxas decodes between products and then
                // serialises them.
                SSD_UNROLL
                for (int k = 0; k < PRODUCTS; ++k) {
                    uint32_t left[4];
                    SSD_UNROLL
                    for (int i = 0; i < 4; ++i) {
                        left[i] = codes[i % 2].pair(half * PRODUCTS + k, i / 2, i / 2 + 2);
                    }
                    ptx::pin(left);
                    ptx::wgmma_fence();
                    ptx::wgmma(sums, left, right + k * TILE * 2 / 16);
                    ptx::wgmma_commit();
                    ptx::wgmma_wait<RUNNING>();
                    if (k == RUNNING - 1) {
                        release(last_empty, half > 0 || step > run.begin);
                    }
                }
                last_empty = stages.activations.empty();
                stages.activations.advance();
            }
            ptx::barrier_arrive(stages.weights.empty());
            stages.weights.advance();
        }
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
        release(last_empty, true);
    }

    SSD_DEVICE void store(Sums & sums, int tile) const {
        constexpr int N = TOKENS / 4;
        const Weights & w = slab.weights;
        const int row = schedule.first_row(tile) + own_row;
        const int first_token = schedule.first_token(tile) + lane() % 4 * 2;
        const int n_token = row < w.n_row ? slab.n_token - first_token : 0;
        const int64_t first = first_token * slab.out_stride + row;
        const float * scales = slab.token_scales + first_token;
        const auto token = [](int i) { return i / 2 * 8 + i % 2; };
        const auto next = [&](char * line, int i) {
            return ptx::advance(line, int(slab.out_stride) * 4, token(i + 1) - token(i));
        };
        const auto sum = [&](int i, int r) -> float & { return sums[i / 2 * 4 + 2 * r + i % 2]; };

        SSD_UNROLL
        for (int i = 0; i < N; i += 2) {
            const float2 scale = *reinterpret_cast<const float2 *>(scales + token(i));
            SSD_UNROLL
            for (int r = 0; r < 2; ++r) {
                sum(i, r) *= scale.x;
                sum(i + 1, r) *= scale.y;
            }
        }
        if (slab.given.tiles) {
            if (const int first_row = schedule.first_row(tile); first_row < w.n_row) {
                hand_over(sums, row < w.n_row, slab.given, schedule.first_token(tile), first_row / TILE + warp,
                          ceil_div(w.n_row, STEP));
            }
            return;
        }
        if (slab.epilogue.residual) {
            char * line = reinterpret_cast<char *>(const_cast<float *>(slab.epilogue.residual) + first);
            SSD_UNROLL
            for (int i = 0; i < N; line = next(line, i++)) {
                const float2 residual = ptx::load_pair(line, token(i) < n_token);
                sum(i, 0) += residual.x;
                sum(i, 1) += residual.y;
            }
        }
        char * line = reinterpret_cast<char *>(slab.epilogue.out + first);
        SSD_UNROLL
        for (int i = 0; i < N; line = next(line, i++)) {
            ptx::store_pair(line, sum(i, 0), sum(i, 1), token(i) < n_token);
        }
    }

    const Slab & slab;
    const Schedule & schedule;
    Stages<Format, TOKENS> stages;
    const int warp;
    const int own_row; // the first of this thread's, within the block
};

template <class Format, int TOKENS>
__global__ void __launch_bounds__(THREADS, 1)
    wgmma_kernel([[maybe_unused]] const __grid_constant__ Slab slab, [[maybe_unused]] Schedule schedule) {
    if constexpr (ptx::HAS_WGMMA && TOKENS > 0) {
        char * const shared = ptx::swizzled_shared();
        Stages<Format, TOKENS> stages(shared);
        if (threadIdx.x == 0) {
            stages.init();
            ptx::proxy_fence_shared();
        }
        int * const number = reinterpret_cast<int *>(shared + stages.NUMBER_OFFSET);
        if (threadIdx.x == WARP && Schedule::rank() == 0) {
            *number = schedule.draw_number();
        }
        ptx::cluster_sync();
        ptx::release_next_launch(); // which draws from the same ticket
        schedule.own = __shfl_sync(ALL_LANES, ptx::load_from_block(ptx::shared_address(number), 0), 0);
        ptx::await_previous_launch();

        if (const int role = warp(); role >= CONSUMER_WARPS) {
            ptx::lower_registers<40>();
            if (role > CONSUMER_WARPS) {
                stages.fetch_weights(slab, schedule, threadIdx.x - CONSUMERS - WARP);
            } else if (lane() == 0) {
                stages.fetch_activations(slab, schedule);
            }
            __syncwarp();
            ptx::cluster_sync(); // neither block may leave while the other can still signal it
        } else {
            ptx::raise_registers<232>();
            Consumer<Format, TOKENS> consumer(slab, schedule, stages, role);
            schedule.for_each_run([&](const Run & run) { consumer.run(run); });
            ptx::cluster_sync();
        }
    }
}

template <class Format, int TOKENS> void launch(const Slab & slab, const Schedule & schedule, cudaStream_t stream) {
    const Grid config{dim3(schedule.tiling.n_cluster * CLUSTER),
                      THREADS,
                      Stages<Format, TOKENS>::BYTES,
                      stream,
                      slab.dependent_launch,
                      CLUSTER};
    config.run(wgmma_kernel<Format, TOKENS>, slab, schedule);
}

} // namespace

void multiply_wgmma(const Slab & slab, unsigned * ticket, cudaStream_t stream) {
    const Tiling tiling = tile(slab.weights.n_row, slab.weights.n_column, slab.n_token, slab.n_processor);
    const Schedule schedule{tiling, ceil_div(slab.n_token, tiling.tokens), ceil_div(slab.weights.n_column, STEP),
                            ticket, 0};
    with_format<&WeightFormat::is_scalar_quantized>(slab.weights.type, [&](auto format) {
        using Format = decltype(format);
        (tiling.tokens == WIDE_TOKENS ? launch<Format, WIDE_TOKENS> : launch<Format, TILE_TOKENS>)(slab, schedule,
                                                                                                   stream);
    });
}

} // namespace ssd::matmul::gemm
