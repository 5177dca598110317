// What the warps of a small batch's block have in common: its steps, its two rings and its messages.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/wgmma.cuh"
#include "arch/tiles.cuh"
#include "matmul/cuda/job.h"

namespace ssd::matmul::batch {

using BatchJob = Job<Layout>;

constexpr int TEAM_THREADS = TEAM_WARPS * WARP, COPYING_WARPS = 2;

// The named barriers.
enum Meeting { TOKEN_CLAIMED = 1, TOKEN_WRITTEN, FIRST_TILE_STORED, ALL_STORED, LAST_TICKET_DRAWN };

struct Messages {
    float2 of_warps[16]; // a token's squares, and its largest magnitude
    int token;
    float factor;                       // of that token
    bool finishes_first, finishes_last; // of the block's tiles
};

static_assert(sizeof(Messages) <= MESSAGE_BYTES);

// A thread's place in a ring whose sizes are known only at run time. It needs no product to advance.
class Ring {
  public:
    // The first stage is at `offset` in shared memory. Its barrier for empty is `apart` from that for full.
    SSD_DEVICE Ring(int n_stage, int offset, int bytes, uint32_t full, int apart)
        : offset(offset), full(full), end(full + n_stage * STAGE_BARRIER_BYTES), n_stage(n_stage), bytes(bytes),
          apart(apart) {}

    SSD_DEVICE uint32_t address() const { return ptx::shared_address(ptx::swizzled_shared()) + offset; }
    SSD_DEVICE void await_full() const { ptx::barrier_wait(full, parity); }
    SSD_DEVICE void await_empty() const { ptx::barrier_wait(full + apart, parity ^ 1); }

    SSD_DEVICE void advance() {
        offset += bytes;
        if ((full += STAGE_BARRIER_BYTES) == end) {
            offset -= n_stage * bytes;
            full -= n_stage * STAGE_BARRIER_BYTES;
            parity ^= 1;
        }
    }

    // For a consumer's warp, of which one lane `arrives`.
    SSD_DEVICE void release(bool arrives) {
        __syncwarp();
        ptx::barrier_arrive(full + apart, arrives);
        advance();
    }

    int offset;
    uint32_t full;

  private:
    uint32_t end;
    int n_stage, bytes, apart, parity = 0;
};

// Its *workers* are the most teams that it could have. All of those encode and finish.
template <int WIDTH> struct Block {
    static constexpr int PANEL_BYTES = WIDTH * LINE_BYTES, STAGE_PANELS = stage_panels(WIDTH);
    static constexpr int OPERAND_BYTES = STAGE_PANELS * PANEL_BYTES, WORKER_WARPS = most_teams(WIDTH) * TEAM_WARPS;

    SSD_DEVICE Block(const BatchJob & job, int number)
        : job(job), l(job.layout), number(number), first_tile(number * l.block_steps / l.n_step),
          first_step(number * l.block_steps % l.n_step),
          n_own(lesser(l.block_steps, l.n_tile * l.n_step - number * l.block_steps)) {}

    SSD_DEVICE Messages & messages() const {
        return *reinterpret_cast<Messages *>(ptx::swizzled_shared() + l.barriers + BARRIER_BYTES);
    }
    SSD_DEVICE int last_tile() const { return first_tile + (first_step + n_own - 1) / l.n_step; }

    // For the workers and one more warp.
    SSD_DEVICE static void meet(Meeting name) { ptx::named_wait(name, (WORKER_WARPS + 1) * WARP); }

    // A stage of weights has a *quarter* for each warp of a team, with every fourth row and a barrier for full. A row
    // keeps its place within 16 bytes.
    SSD_DEVICE int quarter_bytes() const { return l.stage_bytes() / TEAM_WARPS; }
    SSD_DEVICE Ring weight_ring(int quarter = 0, int within = 0) const {
        return {l.n_weight_stage, l.weights + quarter * quarter_bytes() + within, l.stage_bytes(), barrier(0, quarter),
                8 * (WEIGHTS_EMPTY - quarter)};
    }
    SSD_DEVICE Ring operand_ring() const { return {l.n_operand_stage, 0, OPERAND_BYTES, barrier(0, OPERANDS_FULL), 8}; }

    SSD_DEVICE uint32_t barrier(int stage, int which) const {
        return ptx::shared_address(ptx::swizzled_shared()) + l.barriers + stage * STAGE_BARRIER_BYTES + 8 * which;
    }

    // For a thread of its own warp: a warp's lanes would take their turns, at about 60 cycles a barrier.
    SSD_DEVICE void init_barriers(int stage) const {
        SSD_UNROLL
        for (int quarter = 0; quarter < TEAM_WARPS; ++quarter) {
            ptx::barrier_init(barrier(stage, quarter), l.has_map ? 1 : COPYING_WARPS * WARP / TEAM_WARPS);
        }
        ptx::barrier_init(barrier(stage, WEIGHTS_EMPTY), l.n_team * TEAM_WARPS);
        ptx::barrier_init(barrier(stage, OPERANDS_FULL), l.has_tma ? 1 : WARP);
        ptx::barrier_init(barrier(stage, OPERANDS_FULL + 1), l.n_team * TEAM_WARPS);
        ptx::proxy_fence_shared();
    }

    // Calls each(tile, step, how many came before).
    template <class Each> SSD_DEVICE void for_steps(Each each) const {
#pragma unroll 1
        for (int i = 0, tile = first_tile, step = first_step; i < n_own; ++i) {
            each(tile, step, i);
            if (++step == l.n_step) {
                step = 0;
                ++tile;
            }
        }
    }

    const BatchJob & job;
    const Layout & l;
    int number, first_tile, first_step, n_own;

  private:
    static constexpr int WEIGHTS_EMPTY = TEAM_WARPS, OPERANDS_FULL = WEIGHTS_EMPTY + 1; // among a stage's barriers
};

} // namespace ssd::matmul::batch
