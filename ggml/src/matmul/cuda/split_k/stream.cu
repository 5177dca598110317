// A product of few tokens on tensor cores, dense or of experts.
//
// A block streams a run of steps through a ring, and starts on the weights before the launch before it has ended. Each
// warp decodes 16 rows into the left operand: the lane 4g + q has the rows g and g + 8, and the quarter q of a step.
// The tokens are the right operand. Its sums for each row tile are a *part*, which it leaves in scratch for finish.cu.

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/ptx/wgmma.cuh"
#include "matmul/cuda/split_k/tokens.cuh"
#include "runtime/cuda/chained.h"
#include "weights/staged.cuh"

namespace ssd::matmul::split_k {
namespace {

constexpr int THREADS = BLOCK_WARPS * WARP;

// A place in a block's run of steps.
struct Cursor {
    SSD_DEVICE Cursor(const Layout & p, int block)
        : row_tile(block * p.block_steps / p.n_step), step(block * p.block_steps % p.n_step),
          n_left(lesser(p.block_steps, p.n_row_tile * p.n_step - block * p.block_steps)) {}

    SSD_DEVICE void advance(const Layout & p, int n_stage) {
        --n_left;
        stage = stage + 1 == n_stage ? 0 : stage + 1;
        if (++step == p.n_step) {
            step = 0;
            ++row_tile;
        }
    }

    int row_tile, step, n_left, stage = 0;
};

// What a block has of the tokens and of the weights.
struct Share {
    SSD_DEVICE Share(const Job & job, const WarpTokens & tokens)
        : tokens(tokens), weights(job.weights.data + tokens.expert * job.weights.expert_bytes) {
        const int own = __shfl_sync(ALL_LANES, tokens.own, threadIdx.x / 16 % TILE_TOKENS * 4) + threadIdx.x / 128 * 8;
        row = job.scratch + job.layout.activations + own / job.sharing * job.layout.n_step * 2 * STEP +
              threadIdx.x % 16 * 16;
    }

    WarpTokens tokens;
    const char * weights;
    const char * row; // the thread's piece of the token that it fetches, in the first step
};

// A step's tokens are two *panels*. A panel has 128 bytes for each token, in the order of the 128-byte swizzle.
template <class Format, int TILES> class Ring {
    using Row = StagedRow<Format>;
    static constexpr int PITCH = row_pitch(Row::UNITS), BYTES = stage_bytes(Row::UNITS, TILES);
    static constexpr int TILE_BYTES = TILE_TOKENS * 128, PANEL_BYTES = TILES * TILE_BYTES;
    static constexpr int ROWS_AT_ONCE = WARP / Row::UNITS;

  public:
    static constexpr int STAGES = ring_stages(Row::UNITS, TILES);

    SSD_DEVICE Ring(const Job & job, const Share & share)
        : job(job), share(share), row_bytes(int(job.weights.row_bytes)), first_row(threadIdx.x / WARP * WARP_ROWS) {}

    // A warp brings its own rows. The matrix's last unit stands for all that lies past it.
    SSD_DEVICE void fetch_weights(const Cursor & at) const {
        const int row = lane() / Row::UNITS, unit = lane() % Row::UNITS;
        const uint32_t last = lesser(job.weights.n_row - at.row_tile * TILE_ROWS, TILE_ROWS) * row_bytes - 1;
        const char * const row_tile =
            share.weights + int64_t(at.row_tile) * (TILE_ROWS * row_bytes); // aligned to 16 bytes
        const typename Row::Unit source(unit);
        const uint32_t from = (first_row + row) * row_bytes + source.offset(at.step);
        const uint32_t to = ptx::shared_address(staged(at.stage, row)) + unit * 16;
        SSD_UNROLL
        for (int first = 0; first < WARP_ROWS; first += ROWS_AT_ONCE) {
            if (const uint32_t own = from + first * row_bytes;
                row < lesser(ROWS_AT_ONCE, WARP_ROWS - first) && source.is_needed(own)) {
                ptx::copy_async_ahead<128>(to + first * PITCH, row_tile + (lesser(own, last) & ~15u), true);
            }
        }
    }

    // The places of tokens that the block lacks keep stale bytes.
    SSD_DEVICE void fetch_tokens(const Cursor & at) const {
        const int token = threadIdx.x / 16, piece = threadIdx.x % 8, panel = threadIdx.x / 8 % 2;
        const uint32_t to = address_of(at.stage) + panel * PANEL_BYTES + token * 128 + (piece ^ token % 8) * 16;
        SSD_UNROLL
        for (int first = 0; first < TILES * TILE_TOKENS; first += THREADS / 16) {
            if (first + token < share.tokens.count) {
                ptx::copy_async(to + first * 128,
                                share.row + uint32_t(first * job.layout.n_step + at.step) * (2 * STEP), true);
            }
        }
    }

    SSD_DEVICE static void await() {
        ptx::copy_wait<STAGES - 2>();
        if constexpr (USES_WGMMA) {
            ptx::proxy_fence_shared();
        }
        __syncthreads(); // every thread's copies have come, and it is done with the stage before
    }

    SSD_DEVICE void multiply(float (&sums)[4 * TILES], const Cursor & at) const {
        uint32_t left[8][4];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const int row = lane_row() + 8 * r;
            const Codes<__half> codes =
                Row::template decode<__half>(staged(at.stage, row), row * row_bytes, job.weights.n_column,
                                             {at.step, lane() % 4, job.weights.codebook});
            SSD_UNROLL
            for (int w = 0; w < 8; ++w) {
                left[w][r] = codes.pair(w, 0, 1);
                left[w][2 + r] = codes.pair(w, 2, 3);
            }
        }
        if constexpr (USES_WGMMA) {
            multiply_on_wgmma(sums, left, address_of(at.stage));
        } else {
            multiply_on_mma(sums, left, address_of(at.stage));
        }
    }

  private:
    static constexpr bool USES_WGMMA = ptx::HAS_WGMMA && TILES > 1;

    SSD_DEVICE static void multiply_on_wgmma(float (&sums)[4 * TILES], uint32_t (&left)[8][4], uint32_t tokens) {
        const uint64_t right = ptx::wgmma_swizzled_descriptor(tokens);
        SSD_UNROLL
        for (auto & operand : left) {
            ptx::pin(operand);
        }
        ptx::pin(sums);
        ptx::wgmma_fence();
        SSD_UNROLL
        for (int k = 0; k < 8; ++k) {
            ptx::wgmma(sums, left[k], right + (k / 4 * PANEL_BYTES + k % 4 * 32) / 16);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
    }

    SSD_DEVICE void multiply_on_mma(float (&sums)[4 * TILES], uint32_t (&left)[8][4], uint32_t tokens) const {
        constexpr int ABREAST = lesser(TILES, 2);
        SSD_UNROLL
        for (int first = 0; first < TILES && (first == 0 || first * TILE_TOKENS < share.tokens.count);
             first += ABREAST) {
            SSD_UNROLL
            for (int n = 0; n < 4 * ABREAST; ++n) {
                const int i = n / ABREAST, tile = first + n % ABREAST, piece = i % 2 * 4 + lane() / 8;
                uint32_t right[4];
                ptx::load_matrices(right, tokens + i / 2 * PANEL_BYTES + tile * TILE_BYTES + lane() % 8 * 128 +
                                              (piece ^ lane() % 8) * 16);
                ptx::mma(sums + 4 * tile, left[2 * i], right[0], right[1]);
                ptx::mma(sums + 4 * tile, left[2 * i + 1], right[2], right[3]);
            }
        }
    }

    SSD_DEVICE static uint32_t address_of(int stage) {
        return ptx::shared_address(ptx::swizzled_shared()) + stage * BYTES;
    }
    SSD_DEVICE char * staged(int stage, int row) const {
        return ptx::swizzled_shared() + stage * BYTES + 2 * PANEL_BYTES + (first_row + row) * PITCH;
    }

    const Job & job;
    const Share & share;
    const int row_bytes, first_row;
};

// The lane 4g + q has the rows g and g + 8, and of each tile the tokens 2q and 2q + 1.
template <int TILES>
SSD_DEVICE void leave_part(const float (&sums)[4 * TILES], const Job & job, const Share & share, int part) {
    float * const rows = reinterpret_cast<float *>(job.scratch + job.layout.partials) +
                         int64_t(part) * job.layout.n_output * TILE_ROWS + threadIdx.x / WARP * WARP_ROWS + lane_row();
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

template <class Format, int TILES> SSD_DEVICE void stream(const Job & job, const Share & share, int block) {
    const Layout & p = job.layout;
    const Ring<Format, TILES> ring(job, share);
    Cursor at(p, block), ahead = at;
#pragma unroll 1
    for (Cursor early = at; early.stage < ring.STAGES - 1 && early.n_left > 0; early.advance(p, ring.STAGES)) {
        ring.fetch_weights(early);
    }
    ptx::await_previous_launch();
#pragma unroll 1
    for (; ahead.stage < ring.STAGES - 1; ahead.advance(p, ring.STAGES)) {
        if (ahead.n_left > 0) {
            ring.fetch_tokens(ahead);
        }
        ptx::copy_commit();
    }
    while (at.n_left > 0) {
        const int part = p.partial_of(at.row_tile, block);
        float sums[4 * TILES] = {};
        do {
            ring.await();
            if (ahead.n_left > 0) {
                ring.fetch_weights(ahead);
                ring.fetch_tokens(ahead);
            }
            ptx::copy_commit();
            ahead.advance(p, ring.STAGES);
            ring.multiply(sums, at);
            at.advance(p, ring.STAGES);
        } while (at.n_left > 0 && at.step > 0);
        leave_part<TILES>(sums, job, share, part);
    }
}

// Blocks with the same weights are neighbours, so that all but one find them in the L2 cache.
template <int TILES>
__global__ void __launch_bounds__(THREADS, blocks_per_sm(TILES)) stream_kernel(const __grid_constant__ Job job) {
    if (!HAS_ASYNC_COPIES) {
        return;
    }
    ptx::release_next_launch();
    constexpr int GROUP_TOKENS = TILES * TILE_TOKENS;
    const int group = blockIdx.x % job.layout.n_group;
    const Share share(job, TILES == 1 && job.routing.ids
                               ? assignments_from(group, job.routing)
                               : tokens_from(group * GROUP_TOKENS, GROUP_TOKENS, job.layout.n_output));
    if (share.tokens.count == 0) {
        return blockIdx.x == 0 ? ptx::await_previous_launch() : void(); // or else this launch could end before it
    }
    with_device_format<&WeightFormat::is_quantized>(job.weights.type, [&](auto format) {
        stream<decltype(format), TILES>(job, share, blockIdx.x / job.layout.n_group);
    });
}

} // namespace

} // namespace ssd::matmul::split_k

namespace ssd::matmul {

void run(const split_k::Layout & l, const Problem & problem, const Plan &, bool is_prepared, const Context & c) {
    using namespace split_k;
    Job job(problem, l, c);
    if (!is_prepared) {
        encode(job, c.stream);
    }
    chained(l.link, dim3(l.n_block() * l.n_group), THREADS, l.shared_bytes, c.stream)
        .run(l.token_tiles == 1           ? stream_kernel<1>
             : l.token_tiles < MOST_TILES ? stream_kernel<MOST_TILES / 2>
                                          : stream_kernel<MOST_TILES>,
             job);
    job.read_snapshot(); // which only now is sure to be written
    finish(job, c.stream);
}

} // namespace ssd::matmul
