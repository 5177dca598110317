// partial[block][row tile] = operands weights^T over a block's run of steps, for few tokens, dense or grouped.
//
// A block streams its steps through a ring, and starts on the weights before the launch before it has ended. There is
// no producer: each warp copies and decodes its own 16 rows, of which lane 4g + q has g and g + 8.

#include "matmul/cuda/engines.cuh"
#include "matmul/cuda/loader.cuh"
#include "matmul/cuda/scheduler.cuh"

namespace ssd::matmul::split_k {
namespace {

constexpr int THREADS = BLOCK_WARPS * WARP;
static_assert(WARP_ROWS == TILE);

// What a block has of the tokens and of the weights.
struct Share {
    SSD_DEVICE Share(const Job<Layout> & job, const WarpTokens & tokens)
        : tokens(tokens), weights(job.weights.data + tokens.expert * job.weights.expert_bytes) {
        const int own = __shfl_sync(ALL_LANES, tokens.own, threadIdx.x / 16 % TILE_TOKENS * 4) + threadIdx.x / 128 * 8;
        row = job.at<char>(job.layout.activations) + own / job.sharing * job.layout.n_step * 2 * STEP +
              threadIdx.x % 16 * 16;
    }

    WarpTokens tokens;
    const char * weights;
    const char * row; // the thread's piece of the token that it copies, in the first step
};

// A stage has a step's two panels, and then its weights.
template <class Format, int TILES> class Loop {
    using Engine = std::conditional_t<(ptx::HAS_WGMMA && TILES > 1), Wgmma<GGML_SSD_F16>, Mma<GGML_SSD_F16>>;
    static constexpr int UNITS = Loader<Format>::UNITS, PITCH = row_pitch(UNITS), BYTES = stage_bytes(UNITS, TILES);
    static constexpr int STAGES = ring_stages(UNITS, TILES), PANEL_BYTES = TILES * TILE_TOKENS * LINE_BYTES;

  public:
    SSD_DEVICE Loop(const Job<Layout> & job, const Share & share)
        : job(job), share(share), row_bytes(int(job.weights.row_bytes)), first_row(threadIdx.x / WARP * WARP_ROWS) {}

    SSD_DEVICE void run(int block) const {
        const Layout & l = job.layout;
        Cursor at(l, block), ahead = at;
#pragma unroll 1
        for (Cursor early = at; early.stage < STAGES - 1 && early.n_left > 0; early.advance(l, STAGES)) {
            load_weights(early);
        }
        if (!l.follows) {
            ptx::await_previous_launch();
            ptx::release_next_launch();
        }
#pragma unroll 1
        for (; ahead.stage < STAGES - 1; ahead.advance(l, STAGES)) {
            if (ahead.n_left > 0) {
                load_tokens(ahead);
            }
            ptx::copy_commit();
        }
        while (at.n_left > 0) {
            const int partial = l.partial_of(at.row_tile, block);
            float sums[4 * TILES] = {};
            do {
                ptx::copy_wait<STAGES - 2>();
                if constexpr (Engine::IS_ASYNC) {
                    ptx::proxy_fence_shared();
                }
                __syncthreads(); // every thread's copies have come, and it is done with the stage before
                if (ahead.n_left > 0) {
                    load_weights(ahead);
                    load_tokens(ahead);
                }
                ptx::copy_commit();
                ahead.advance(l, STAGES);
                multiply(sums, at);
                at.advance(l, STAGES);
            } while (at.n_left > 0 && at.step > 0);
            store(sums, partial);
        }
    }

  private:
    SSD_DEVICE void load_weights(const Cursor & at) const {
        Loader<Format>::load_own_rows(staged(at.stage), share.weights + int64_t(at.row_tile) * (TILE_ROWS * row_bytes),
                                      lesser(job.weights.n_row - at.row_tile * TILE_ROWS, TILE_ROWS), row_bytes,
                                      first_row, at.step);
    }

    // The places of tokens that the block lacks keep stale bytes.
    SSD_DEVICE void load_tokens(const Cursor & at) const {
        const int token = threadIdx.x / 16, piece = threadIdx.x % 8, panel = threadIdx.x / 8 % 2;
        const uint32_t to = address_of(at.stage) + panel * PANEL_BYTES + token * LINE_BYTES + swizzled(token, piece);
        SSD_UNROLL
        for (int first = 0; first < TILES * TILE_TOKENS; first += THREADS / 16) {
            if (first + token < share.tokens.count) {
                ptx::copy_async(to + first * LINE_BYTES,
                                share.row + uint32_t(first * job.layout.n_step + at.step) * (2 * STEP));
            }
        }
    }

    SSD_DEVICE void multiply(float (&sums)[4 * TILES], const Cursor & at) const {
        Left<Format, Engine, Encoding::F16_STEPS> left;
        uint32_t words[STEP_PRODUCTS][4];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) { // one row after the other, or ptxas runs short of registers for the constants
            const int row = lane_row() + 8 * r;
            left.decode(r, job.weights, staged(at.stage) + (first_row + row) * PITCH, row * row_bytes, at.step);
            SSD_UNROLL
            for (int i = 0; i < 2 * STEP_PRODUCTS; ++i) {
                words[i / 2][i % 2 * 2 + r] = left.word(i / 2, i % 2, r);
            }
        }
        Engine::template decoded_step<TILES * TILE_TOKENS>(sums, words, address_of(at.stage), share.tokens.count);
    }

    SSD_DEVICE void store(const float (&sums)[4 * TILES], int partial) const {
        float * const rows = job.at<float>(job.layout.partials) + int64_t(partial) * job.layout.n_output * TILE_ROWS +
                             threadIdx.x / WARP * WARP_ROWS + lane_row();
        SSD_UNROLL
        for (int j = 0; j < 2; ++j) {
            const int place = lane() % 4 * 2 + j;
            float * const to = rows + __shfl_sync(ALL_LANES, share.tokens.own, 4 * place) * TILE_ROWS;
            SSD_UNROLL
            for (int tile = 0; tile < TILES; ++tile) {
                if (tile * TILE_TOKENS + place < share.tokens.count) {
                    to[tile * TILE_TOKENS * TILE_ROWS] = sums[4 * tile + j];
                    to[tile * TILE_TOKENS * TILE_ROWS + 8] = sums[4 * tile + 2 + j];
                }
            }
        }
    }

    SSD_DEVICE static uint32_t address_of(int stage) {
        return ptx::shared_address(ptx::swizzled_shared()) + stage * BYTES;
    }
    SSD_DEVICE static char * staged(int stage) { return ptx::swizzled_shared() + stage * BYTES + 2 * PANEL_BYTES; }

    const Job<Layout> & job;
    const Share & share;
    const int row_bytes, first_row;
};

// Blocks with the same weights are neighbours, so that all but one find them in the L2 cache.
template <int TILES>
__global__ void __launch_bounds__(THREADS, blocks_per_sm(TILES))
    split_k_kernel(const __grid_constant__ Job<Layout> job) {
    if (!HAS_ASYNC_COPIES) {
        return;
    }
    if (!job.layout.leads) {
        ptx::release_next_launch();
    }
    constexpr int GROUP_TOKENS = TILES * TILE_TOKENS;
    const int group = blockIdx.x % job.layout.n_group;
    const Share share(job, TILES == 1 && job.routing.ids
                               ? assignments_from(group, job.routing)
                               : tokens_from(group * GROUP_TOKENS, GROUP_TOKENS, job.layout.n_output));
    if (share.tokens.count > 0) {
        with_device_format<&WeightFormat::is_quantized>(job.weights.type, [&](auto format) {
            Loop<decltype(format), TILES>(job, share).run(blockIdx.x / job.layout.n_group);
        });
    }
    if (blockIdx.x == 0) {
        ptx::await_previous_launch(); // or else this launch could end before it
    }
}

} // namespace
} // namespace ssd::matmul::split_k

void ssd::matmul::run(Jobs<split_k::Layout> jobs, bool is_prepared) {
    using namespace split_k;
    for (size_t i = 0; i < jobs.size() && !is_prepared; ++i) {
        if (i == 0 || jobs[i].layout.activations != jobs[i - 1].layout.activations) {
            encode(jobs[i]);
        }
    }
    for (Job<Layout> & job : jobs) {
        const Layout & l = job.layout;
        job.grid(l.n_block() * l.n_group, THREADS, l.shared_bytes)
            .run(l.token_tiles == 1           ? split_k_kernel<1>
                 : l.token_tiles < MOST_TILES ? split_k_kernel<MOST_TILES / 2>
                                              : split_k_kernel<MOST_TILES>,
                 job);
        job.read_snapshot(); // which only now is sure to be written
    }
    finish(jobs);
}
