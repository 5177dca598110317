// The grouped product: for each expert, its weights times the operands of its assignments.
//
// Weights are the left operand, which may come from registers, so they are dequantized there and never written
// anywhere. A block persists, and takes one item after another. One warpgroup fetches. Three others take 64 rows each,
// and a tile of any multiple of 16 assignments: while their products run, they decode the next operands.

#pragma once

#include "arch/activations.cuh"
#include "arch/ptx/wgmma.cuh"
#include "matmul/cuda/grouped/fetch.cuh"

namespace ssd::matmul::grouped {

constexpr int THREADS = CONSUMER_WARPS * WARP + 2 * COPIERS;

// A thread has two adjacent rows. Its sum 4n + 2r + j is row r, and the tile's assignment 8n + 2q + j.
template <class Format, bool WGMMA> class Consumer {
    using Memory = Rings<Format, WGMMA>;
    static constexpr int TOKENS = Memory::TOKENS, PRODUCTS = STEP / TILE;
    static constexpr int RUNNING = 1; // wgmmas that run while the next is decoded; see multiply_from()
    using Sums = float[TOKENS / 2];

  public:
    SSD_DEVICE Consumer(const Job & job, const Memory & rings, int warp)
        : job(job), m(job.weights), rings(rings), group(warp / GROUP_WARPS) {
        const int w = warp % GROUP_WARPS, g = lane_row();
        const int run = job.epilogue.hands_over() ? g % 4 : w,
                  within = job.epilogue.hands_over() ? 4 * w + g / 4 * 2 : 2 * g;
        row_in_group = run * job.run_stride() + within;
        place = row_place(group * GROUP_ROWS + run * TILE + within, Memory::UNITS);
        position = w * TILE + 2 * g;
    }

    SSD_DEVICE void run(const Item & item) {
        const int own_group = item.first_group + group, row = job.first_row(own_group) + row_in_group;
        const uint32_t address = uint32_t(uintptr_t(job.weights_of(item))) + row * uint32_t(m.row_bytes);
        if (own_group * GROUP_ROWS >= job.out_pitch()) {
            return pass(item.n_step);
        }
        Sums sums = {};
        if constexpr (!WGMMA) {
            multiply_on_mma(sums, item, address);
        } else if (item.n_step > 0) {
            multiply_from<TILE>(sums, item, address);
        }
        store(sums, item.tile, row, own_group * GROUP_ROWS + position);
    }

  private:
    template <class Ring> SSD_DEVICE static void release(Ring & ring) {
        __syncwarp();
        ptx::barrier_arrive(ring.empty(), Memory::RELEASING_LANES == WARP || lane() == 0);
        ring.advance();
    }

    SSD_DEVICE void pass(int n_step) {
#pragma unroll 1
        for (int step = 0; step < n_step; ++step) {
            rings.weights.await_full();
            release(rings.weights);
            rings.operands.await_full();
            release(rings.operands);
        }
    }

    // This thread's weights of a step.
    struct Left {
        decltype(Format::template decode<__nv_bfloat16>(nullptr, {})) rows[2];

        SSD_DEVICE void get(uint32_t (&words)[4], int product) const {
            SSD_UNROLL
            for (int i = 0; i < 4; ++i) {
                words[i] = rows[i % 2].pair(product, i / 2 * 2, i / 2 * 2 + 1);
            }
        }
    };

    SSD_DEVICE Left take_weights(int step, uint32_t address) {
        rings.weights.await_full();
        Left left;
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            left.rows[r] = StagedRow<Format>::template decode<__nv_bfloat16>(
                rings.weights.stage() + place + r * Memory::UNITS * 16, address + r * uint32_t(m.row_bytes), m.n_column,
                {step, lane() % 4, m.codebook});
        }
        release(rings.weights);
        return left;
    }

    // Each width of wgmma has a loop of its own.
    template <int N> SSD_DEVICE void multiply_from(Sums & all, const Item & item, uint32_t address) {
        if constexpr (N < TOKENS) {
            if (item.tile.count > N) {
                return multiply_from<N + TILE>(all, item, address);
            }
        }
        float sums[N / 2] = {};
        ptx::pin(sums);
        int step = 0;
        do {
            rings.operands.await_full();
            ptx::proxy_fence_shared();
            const Left left = take_weights(step, address);
            const uint64_t right = ptx::wgmma_swizzled_descriptor(ptx::shared_address(rings.operands.stage()));
            // Each product is a group of its own. In a larger one, ptxas decodes between products and then serialises
            // them.
            SSD_UNROLL
            for (int k = 0; k < PRODUCTS; ++k) {
                uint32_t words[4];
                left.get(words, k);
                ptx::pin(words);
                ptx::wgmma_fence();
                ptx::wgmma_bf16(sums, words, right + (k / 4 * Memory::HALF_BYTES + k % 4 * TILE * 2) / 16);
                ptx::wgmma_commit();
                ptx::wgmma_wait<RUNNING>();
            }
            // With more running, or any past the loop's end, ptxas keeps their operands in registers of their own for
            // each width, runs out, and serialises them.
            ptx::wgmma_wait<0>();
            release(rings.operands);
        } while (++step < item.n_step);
        ptx::pin(sums);
        SSD_UNROLL
        for (int i = 0; i < N / 2; ++i) {
            all[i] = sums[i];
        }
    }

    SSD_DEVICE void multiply_on_mma(Sums & sums, const Item & item, uint32_t address) {
        const int token = lane() / TILE * 8 + lane() % 8;
        for (int step = 0; step < item.n_step; ++step) {
            rings.operands.await_full();
            const Left left = take_weights(step, address); // which also joins the lanes again, as ldmatrix needs
            const uint32_t line = ptx::shared_address(rings.operands.stage()) + token * LINE_BYTES;
            SSD_UNROLL
            for (int k = 0; k < PRODUCTS; ++k) {
                uint32_t words[4], right[4];
                left.get(words, k);
                const uint32_t piece =
                    line + k / 4 * Memory::HALF_BYTES + ((k % 4 * 2 + lane() / 8 % 2) ^ lane() % 8) * 16;
                SSD_UNROLL
                for (int first = 0; first < TOKENS; first += TILE) {
                    if (first < item.tile.count) {
                        ptx::load_matrices(right, piece + first * LINE_BYTES);
                        ptx::mma_bf16(sums + first / 2, words, right[0], right[1]);
                        ptx::mma_bf16(sums + first / 2 + 4, words, right[2], right[3]);
                    }
                }
            }
            release(rings.operands);
        }
    }

    SSD_DEVICE void store(const Sums & sums, const TokenTile & tile, int row, int column) const {
        constexpr int BATCH = 8; // of this thread's assignments, whose loads are in flight together
        const Output output = job.epilogue.output;
        const bool is_real = row < m.n_row && tile.expert < job.n_expert;
        const float scale = is_real && job.epilogue.scales ? job.epilogue.scales[tile.expert] : 1;
        const float * const biases = is_real && job.epilogue.biases
                                         ? job.epilogue.biases + tile.expert * job.epilogue.bias_stride + row
                                         : nullptr;
        const float2 bias = biases ? float2{biases[0], biases[1]} : float2{};
        const int n_own = column < job.out_pitch() ? tile.count - lane() % 4 * 2 : 0;
        const int bytes = output == Output::F32 ? 4 : 2;
        char * const out = reinterpret_cast<char *>(job.epilogue.raw) + column * bytes;
        const auto token = [](int i) { return i / 2 * 8 + i % 2; };

        SSD_UNROLL
        for (int first = 0; first < TOKENS / 4; first += BATCH) {
            if (token(first) >= tile.count) {
                break;
            }
            char * to[BATCH];
            float2 values[BATCH];
            const auto for_each = [&](auto use) {
                SSD_UNROLL
                for (int i = 0; i < BATCH; ++i) {
                    use(to[i], values[i], first + i, token(first + i) < n_own);
                }
            };
            for_each([&](char *& line, float2 & v, int i, bool) {
                const int assignment = job.order[tile.first + lesser(token(i) + lane() % 4 * 2, tile.count - 1)];
                line = ptx::advance(out, job.out_pitch() * bytes, assignment);
                v = {fmaf(sums[i / 2 * 4 + i % 2], scale, bias.x), fmaf(sums[i / 2 * 4 + 2 + i % 2], scale, bias.y)};
                v = is_real ? v : float2{};
            });
            if (output == Output::F32) {
                for_each([](char * line, float2 v, int, bool wanted) { ptx::store_pair(line, v.x, v.y, wanted); });
                continue;
            }
            if (output == Output::SQUARED_RELU) {
                const auto squared = [](float x) { return x > 0 ? x * x : 0; };
                for_each([&](char *, float2 & v, int, bool) { v = {squared(v.x), squared(v.y)}; });
            } else if (output == Output::SILU) {
                for_each([](char *, float2 & v, int, bool) { v = {silu(v.x), silu(v.y)}; });
            } else if (output == Output::GATED) {
                for_each([](char * line, float2 & v, int, bool wanted) {
                    const float2 gate = from_bf16(ptx::load_word(line, wanted));
                    v = {v.x * gate.x, v.y * gate.y};
                });
            }
            for_each([](char * line, float2 v, int, bool wanted) { ptx::store_word(line, to_bf16(v.x, v.y), wanted); });
        }
    }

    const Job & job;
    const Weights & m;
    Memory rings;
    const int group;
    int row_in_group, place; // of this thread's first row, among the weights and in a stage
    int position;            // of its first output among the group's
};

template <class Format, bool WGMMA>
__global__ void __launch_bounds__(THREADS, 1) grouped_kernel([[maybe_unused]] const __grid_constant__ Job job) {
#if __CUDA_ARCH__ >= 800
    if constexpr (!WGMMA || ptx::HAS_WGMMA) {
        char * const shared = ptx::swizzled_shared();
        Rings<Format, WGMMA> rings(shared, job.layout);
        if (threadIdx.x == 0) {
            rings.init();
        }
        __syncthreads();
        ptx::release_next_launch();
        ptx::await_previous_launch();

        if (const int role = warp(); role >= CONSUMER_WARPS) {
            if constexpr (WGMMA) {
                ptx::lower_registers<56>();
            }
            const int thread = threadIdx.x - CONSUMER_WARPS * WARP;
            if (role < CONSUMER_WARPS + COPIERS / WARP) {
                rings.fetch_weights(job, thread);
            } else {
                rings.gather_operands(job, thread - COPIERS);
            }
            ptx::copy_commit();
            ptx::copy_wait<0>();
        } else {
            if constexpr (WGMMA) {
                ptx::raise_registers<152>();
            }
            Consumer<Format, WGMMA> consumer(job, rings, role);
            job.for_each_item([&](const Item & item) { consumer.run(item); });
        }
    }
#endif
}

} // namespace ssd::matmul::grouped
