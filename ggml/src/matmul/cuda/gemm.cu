// out = epilogue(operands weights^T), for a prompt's quantized weights on Hopper.
//
// A block takes 128 rows and 128 or 256 tokens, and shares its operands with the other block of its cluster. One
// warpgroup is the producer, and operands and raw weights have a ring each. Two consumer warpgroups take 64 rows each:
// while their products run, they decode the next weights.

#include "arch/ptx/cluster.cuh"
#include "arch/stage_ring.cuh"
#include "matmul/cuda/engines.cuh"
#include "matmul/cuda/epilogue.cuh"
#include "matmul/cuda/loader.cuh"

namespace ssd::matmul::gemm {
namespace {

using Engine = Wgmma<GGML_SSD_F16>;
using Clusters = Schedule<CLUSTER>;

constexpr int CONSUMERS = CONSUMER_WARPS * WARP, LOADERS = 3 * WARP, THREADS = CONSUMERS + WARP + LOADERS;
constexpr int SHARED_BYTES = 227 * 1024, BARRIER_BYTES = 256;
static_assert(BLOCK_ROWS == STEP && CONSUMER_WARPS == STRIPS, "a block hands over one step, and a warp one strip");

// A thread's place in the block's rings. A stage of operands is one panel.
template <class Format, int TOKENS> class Loop {
    static constexpr int UNITS = Loader<Format>::UNITS;
    static constexpr int PANEL_BYTES = TOKENS * LINE_BYTES, N_PANEL = TOKENS == WIDE_TOKENS ? 5 : 8;
    static constexpr int WEIGHTS_OFFSET = N_PANEL * PANEL_BYTES, WEIGHT_BYTES = row_place(BLOCK_ROWS, UNITS);
    static constexpr int N_WEIGHT_STAGE = lesser((SHARED_BYTES - BARRIER_BYTES - WEIGHTS_OFFSET) / WEIGHT_BYTES, 6);
    static constexpr int BARRIERS_OFFSET = WEIGHTS_OFFSET + N_WEIGHT_STAGE * WEIGHT_BYTES;

  public:
    static constexpr int BYTES = BARRIERS_OFFSET + BARRIER_BYTES;

    SSD_DEVICE Loop(const Slab & slab, Clusters & schedule, char * shared)
        : slab(slab), schedule(schedule), operands(shared, N_PANEL, shared + BARRIERS_OFFSET),
          weights(shared + WEIGHTS_OFFSET, N_WEIGHT_STAGE, shared + BARRIERS_OFFSET + BARRIER_BYTES / 2),
          number(reinterpret_cast<int *>(shared + BYTES - 4)) {}

    SSD_DEVICE void run() {
        if (threadIdx.x == 0) {
            operands.init(1, CLUSTER * CONSUMER_WARPS);
            weights.init(LOADERS, CONSUMERS);
            ptx::proxy_fence_shared();
        }
        if (threadIdx.x == WARP && Clusters::rank() == 0) {
            *number = schedule.draw_number();
        }
        ptx::cluster_sync();
        if (slab.layout.leads) {
            ptx::await_previous_launch();
        }
        ptx::release_next_launch(); // which draws from the same ticket
        schedule.own = __shfl_sync(ALL_LANES, ptx::load_from_block(ptx::shared_address(number), 0), 0);
        if (!slab.layout.follows) {
            ptx::await_previous_launch();
        }

        if (const int role = warp(); role >= CONSUMER_WARPS) {
            ptx::lower_registers<40>();
            if (role > CONSUMER_WARPS) {
                produce_weights(threadIdx.x - CONSUMERS - WARP);
            } else if (lane() == 0) {
                produce_operands();
            }
            __syncwarp();
            ptx::await_previous_launch(); // one that follows must not end first, as the next waits only for it
            ptx::cluster_sync();          // neither block may leave while the other can still signal it
        } else {
            ptx::raise_registers<232>();
            // The first of the thread's two adjacent rows, within the block.
            const int own_row = slab.given.tiles ? row_in_strip(role) : role * TILE + lane_row() * 2;
            schedule.for_each_run([&](const Run & run) {
                float sums[TOKENS / 2] = {};
                consume(sums, run, own_row);
                if (schedule.fix_up(sums, slab, run, role)) {
                    store(sums, slab, schedule.first_token(run.tile), schedule.first_row(run.tile), own_row, role);
                }
            });
            ptx::cluster_sync();
        }
    }

  private:
    // For one thread. Each block of a cluster copies half of the tokens, for both.
    SSD_DEVICE void produce_operands() {
        constexpr int OWN_BYTES = PANEL_BYTES / CLUSTER;
        const char * const tiles = slab.taken.tiles ? slab.taken.tiles : slab.at<char>(slab.layout.activations);
        schedule.for_each_run([&](const Run & run) {
            const int token = schedule.first_token(run.tile) + Clusters::rank() * TOKENS / CLUSTER;
            const char * const first = tiles + tiled_offset(token, 0, 0, schedule.n_step);
            for (int panel = 2 * run.begin; panel < 2 * run.end; ++panel, operands.advance()) {
                operands.await_empty();
                ptx::arrive_and_expect(operands.full(), PANEL_BYTES);
                ptx::copy_bulk_to_cluster(operands.address() + Clusters::rank() * OWN_BYTES,
                                          first + panel * (TILE_TOKENS * LINE_BYTES), OWN_BYTES, operands.full());
            }
        });
    }

    SSD_DEVICE void produce_weights(int thread) {
        const Weights & w = slab.weights;
        schedule.for_each_run([&](const Run & run) {
            const char * const first = w.data + schedule.first_row(run.tile) * w.row_bytes;
            for (int step = run.begin; step < run.end; ++step) {
                weights.fill([&](uint32_t to) {
                    Loader<Format>::template load_tile<BLOCK_ROWS, LOADERS>(to, w, first, thread, step);
                });
            }
        });
        finish_copies();
    }

    SSD_DEVICE static void release(uint32_t empty, bool wanted) {
        ptx::arrive_in_block(empty, lane(), wanted && lane() < CLUSTER);
    }

    SSD_DEVICE void consume(float (&sums)[TOKENS / 2], const Run & run, int own_row) {
        constexpr int PRODUCTS = STEP_PRODUCTS / 2; // of a panel
        const uint32_t row_bytes = uint32_t(slab.weights.row_bytes);
        constexpr int RUNNING = 3; // products that may be unfinished while the next is decoded
        uint32_t last_empty = 0;   // the barrier that frees the last panel
        Engine::pin(sums);
        for (int step = run.begin; step < run.end; ++step) {
            weights.await_full();
            Left<Format, Engine, Encoding::F16_TILES> left;
            SSD_UNROLL
            for (int r = 0; r < 2; ++r) { // a block's first row is aligned
                left.decode(r, slab.weights, weights.stage() + row_place(own_row, UNITS) + r * UNITS * 16,
                            own_row * row_bytes + r * row_bytes, step);
            }
            SSD_UNROLL
            for (int half = 0; half < 2; ++half) {
                operands.await_full();
                const uint64_t right = ptx::wgmma_swizzled_descriptor(operands.address());
                SSD_UNROLL
                for (int k = 0; k < PRODUCTS; ++k) {
                    Engine::overlap<RUNNING>(sums, left, half * PRODUCTS + k, right + Engine::offset_of<TOKENS>(k));
                    if (k == RUNNING - 1) {
                        release(last_empty, half > 0 || step > run.begin);
                    }
                }
                last_empty = operands.empty();
                operands.advance();
            }
            ptx::barrier_arrive(weights.empty());
            weights.advance();
        }
        ptx::wgmma_wait<0>();
        Engine::pin(sums);
        release(last_empty, true);
    }

    const Slab & slab;
    Clusters & schedule;
    StageRing<PANEL_BYTES> operands;
    StageRing<WEIGHT_BYTES> weights;
    int * number; // the cluster's, after the weights' barriers
};

template <class Format, int TOKENS>
__global__ void __launch_bounds__(THREADS, 1)
    wgmma_kernel([[maybe_unused]] const __grid_constant__ Slab slab, [[maybe_unused]] Clusters schedule) {
    if constexpr (Engine::IS_COMPILED && TOKENS > 0) {
        Loop<Format, TOKENS>(slab, schedule, ptx::swizzled_shared()).run();
    }
}

template <class Format, int TOKENS> void launch(const Slab & slab, const Clusters & schedule) {
    Grid grid = slab.grid(schedule.tiling.n_cluster * CLUSTER, THREADS, Loop<Format, TOKENS>::BYTES);
    grid.cluster = CLUSTER;
    grid.run(wgmma_kernel<Format, TOKENS>, slab, schedule);
}

} // namespace

void multiply_wgmma(const Slab & slab) {
    const Clusters schedule = Clusters::of(slab);
    with_format<&WeightFormat::is_scalar_quantized>(slab.weights.type, [&](auto format) {
        using Format = decltype(format);
        (schedule.tiling.tokens == WIDE_TOKENS ? launch<Format, WIDE_TOKENS> : launch<Format, TILE_TOKENS>)(slab,
                                                                                                            schedule);
    });
}

} // namespace ssd::matmul::gemm
