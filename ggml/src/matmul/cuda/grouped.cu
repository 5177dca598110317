// raw[assignment] = epilogue(operands[assignment] weights[its expert]^T), for a prompt.
//
// A block persists, and takes one item after another. Two producer warps fill a ring of raw weights, and two gather a
// ring of operands. Three consumer warpgroups take 64 rows each, and a tile of any multiple of 16 assignments.

#include "arch/stage_ring.cuh"
#include "matmul/cuda/engines.cuh"
#include "matmul/cuda/epilogue.cuh"
#include "matmul/cuda/loader.cuh"

namespace ssd::matmul::grouped {
namespace {

constexpr int GROUP_WARPS = 4, CONSUMER_WARPS = CONSUMER_GROUPS * GROUP_WARPS;
constexpr int COPIERS = 2 * WARP; // for each ring. They take 8 rows at a time, with 8 lanes for each.
constexpr int THREADS = CONSUMER_WARPS * WARP + 2 * COPIERS;

template <class Format, int I = 0> constexpr int whole_units() {
    if constexpr (std::is_same_v<Format, FormatAt<I>>) {
        return whole_block_units(WEIGHT_FORMATS[I]);
    } else {
        return whole_units<Format, I + 1>();
    }
}
template <class Format> constexpr int WHOLE_UNITS = whole_units<Format>();

// A thread's place in the block's rings. The barriers come last.
template <class Format, class Engine> class Loop {
    static constexpr int TOKENS = Engine::IS_ASYNC ? WGMMA_TOKENS : MMA_TOKENS, PANEL_BYTES = TOKENS * LINE_BYTES;
    static constexpr int STEPS = Engine::IS_ASYNC && WHOLE_UNITS<Format> > 0 ? 2 : 1; // in a stage of weights
    static constexpr int UNITS = STEPS > 1 ? WHOLE_UNITS<Format> : Loader<Format>::UNITS;
    // Where each lane releases a stage for itself, racecheck can follow. It does not see a __syncwarp() that is
    // compiled away.
    static constexpr int RELEASING_LANES = Engine::IS_ASYNC ? 1 : WARP;
    using Sums = float[TOKENS / 2];

  public:
    SSD_DEVICE Loop(const Schedule & job, const Layout & l, char * shared)
        : job(job), operands(shared, l.n_operand_stage, shared + l.shared_bytes - BARRIER_BYTES),
          weights(shared + l.n_operand_stage * 2 * PANEL_BYTES, l.n_weight_stage,
                  shared + l.shared_bytes - BARRIER_BYTES / 2) {}

    SSD_DEVICE void run() {
        if (threadIdx.x == 0) {
            operands.init(COPIERS, CONSUMER_WARPS * RELEASING_LANES);
            weights.init(COPIERS, CONSUMER_WARPS * RELEASING_LANES);
        }
        __syncthreads();
        ptx::release_next_launch();
        ptx::await_previous_launch();

        if (const int role = warp(); role >= CONSUMER_WARPS) {
            if constexpr (Engine::IS_ASYNC) {
                ptx::lower_registers<56>();
            }
            const int thread = threadIdx.x - CONSUMER_WARPS * WARP;
            role < CONSUMER_WARPS + COPIERS / WARP ? produce_weights(thread) : produce_operands(thread - COPIERS);
            finish_copies();
        } else {
            if constexpr (Engine::IS_ASYNC) {
                ptx::raise_registers<152>();
            }
            consume(role / GROUP_WARPS, role % GROUP_WARPS);
        }
    }

  private:
    SSD_DEVICE void produce_weights(int thread) {
        job.for_each_item([&](const Item & item) {
            const auto first_row = [&](int group) { return job.first_row(item.first_group + group); };
            const char * const expert = job.weights_of(item);
            for (int step = 0; step < item.n_step; step += STEPS) {
                weights.fill([&](uint32_t to) {
                    if constexpr (STEPS > 1) {
                        Loader<Format>::template load_blocks<UNITS>(to, job.weights, expert, first_row,
                                                                    job.run_stride(), thread, step);
                    } else {
                        Loader<Format>::load_groups(to, job.weights, expert, first_row, job.run_stride(), thread, step);
                    }
                });
            }
        });
    }

    // A tile is filled to a multiple of 16 with its last assignment.
    SSD_DEVICE void produce_operands(int thread) {
        const uint32_t pitch = uint32_t(operand_pitch(job.weights.n_column)) * 2;
        const int own_row = thread / 8, piece = thread % 8;
        job.for_each_item([&](const Item & item) {
            uint32_t offsets[TOKENS / 8];
            SSD_UNROLL
            for (int i = 0; i < TOKENS / 8; ++i) {
                offsets[i] = unsigned(job.assignment(item.tile, 8 * i + own_row)) / job.sharing * pitch;
            }
            const char * column = job.operands + piece * 16;
            for (int step = 0; step < item.n_step; ++step, column += 2 * LINE_BYTES) {
                operands.fill([&](uint32_t stage) {
                    const uint32_t to = stage + own_row * LINE_BYTES + (piece ^ own_row) * 16;
                    SSD_UNROLL
                    for (int i = 0; i < TOKENS / 8 && (i % 2 == 1 || 8 * i < item.tile.count); ++i) {
                        const char * from = ptx::advance(column, offsets[i]);
                        ptx::copy_async(to + 8 * i * LINE_BYTES, from);
                        ptx::copy_async(to + 8 * i * LINE_BYTES + PANEL_BYTES, from + LINE_BYTES);
                    }
                });
            }
        });
    }

    // For warp w of a group. A thread has two adjacent rows.
    SSD_DEVICE void consume(int group, int w) {
        const int g = lane_row();
        const int run = job.epilogue.hands_over() ? g % 4 : w;
        const int within = job.epilogue.hands_over() ? 4 * w + g / 4 * 2 : 2 * g;
        const int row_in_group = run * job.run_stride() + within, position = w * TILE + 2 * g; // among its outputs
        const int place = row_place(group * GROUP_ROWS + run * TILE + within, UNITS);
        job.for_each_item([&](const Item & item) {
            const int own_group = item.first_group + group, row = job.first_row(own_group) + row_in_group;
            const uint32_t address = uint32_t(uintptr_t(job.weights_of(item))) + row * uint32_t(job.weights.row_bytes);
            if (own_group * GROUP_ROWS >= job.out_pitch()) {
                return pass(item.n_step);
            }
            Sums sums = {};
            if (item.n_step > 0) {
                multiply<(Engine::IS_ASYNC ? TILE : TOKENS)>(sums, item, place, address);
            }
            store(sums, job, item.tile, row, own_group * GROUP_ROWS + position);
        });
    }

    SSD_DEVICE void pass(int n_step) {
#pragma unroll 1
        for (int step = 0; step < n_step; ++step) {
            if (step % STEPS == 0) {
                weights.await_full();
                weights.template release<RELEASING_LANES>();
            }
            operands.await_full();
            operands.template release<RELEASING_LANES>();
        }
    }

    // Each width of wgmma, from N on, has a loop of its own.
    template <int N> SSD_DEVICE void multiply(Sums & all, const Item & item, int place, uint32_t address) {
        if constexpr (N < TOKENS) {
            if (item.tile.count > N) {
                return multiply<N + TILE>(all, item, place, address);
            }
        }
        float sums[N / 2] = {};
        Engine::pin(sums);
        int step = 0;
        do {
            SSD_UNROLL
            for (int half = 0; half < STEPS; ++half) {
                operands.await_full();
                if constexpr (Engine::IS_ASYNC) {
                    ptx::proxy_fence_shared();
                }
                if (half == 0) {
                    weights.await_full();
                }
                Left<Format, Engine, Encoding::BF16_STEPS> left;
                SSD_UNROLL
                for (int r = 0; r < 2; ++r) {
                    const char * const staged = weights.stage() + place + r * UNITS * 16;
                    const uint32_t of_row = address + r * uint32_t(job.weights.row_bytes);
                    if constexpr (STEPS > 1) {
                        left.decode_half(r, staged, of_row + Format::piece(0, step).offset, half);
                    } else {
                        left.decode(r, job.weights, staged, of_row, step);
                    }
                }
                if (half == STEPS - 1) {
                    weights.template release<RELEASING_LANES>(); // which also joins the lanes again, as ldmatrix needs
                }
                Engine::template interleaved_step<TOKENS>(sums, left, operands.address(), item.tile.count);
                operands.template release<RELEASING_LANES>();
            }
        } while ((step += STEPS) < item.n_step);
        Engine::pin(sums);
        SSD_UNROLL
        for (int i = 0; i < N / 2; ++i) {
            all[i] = sums[i];
        }
    }

    const Schedule & job;
    StageRing<2 * PANEL_BYTES> operands;
    StageRing<row_place(BLOCK_ROWS, UNITS)> weights;
};

template <class Format, class Engine>
__global__ void __launch_bounds__(THREADS, 1) grouped_kernel([[maybe_unused]] const __grid_constant__ Schedule job) {
    if constexpr (Engine::IS_COMPILED) {
        Loop<Format, Engine>(job, job.layout, ptx::swizzled_shared()).run();
    }
}

void multiply_bf16(const Schedule & job) {
    with_format<&WeightFormat::is_staged>(job.weights.type, [&](auto format) {
        using Format = decltype(format);
        job.grid(job.n_block(BLOCK_ROWS), THREADS, job.layout.shared_bytes)
            .run(job.path == Path::GROUPED_WGMMA ? grouped_kernel<Format, Wgmma<GGML_SSD_BF16>>
                                                 : grouped_kernel<Format, Mma<GGML_SSD_BF16>>,
                 job);
    });
}

} // namespace
} // namespace ssd::matmul::grouped

void ssd::matmul::run(const Job<grouped::Layout> & job, bool is_prepared) {
    using namespace grouped;
    if (!is_prepared) {
        sort(job);
    }
    const Layout & l = job.layout;
    const char * const handed = reinterpret_cast<const char *>(job.activations.data);
    const Schedule schedule{job, job.activations.is_handed_over ? handed : job.at<char>(l.operands),
                            job.at<int>(l.order)};
    job.path == Path::GROUPED_INT8 ? multiply_int8(schedule, is_prepared) : multiply_bf16(schedule);
    if (job.epilogue.is_summed) {
        add_up_experts(job, job.at<float>(l.router_weights));
    }
}
