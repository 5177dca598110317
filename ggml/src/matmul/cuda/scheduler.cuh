// Which rows, tokens and steps each block takes: stream-K over dense tiles, persistent blocks over experts' tiles, and
// split-K for few tokens.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "matmul/cuda/routing.cuh"
#include "matmul/cuda/slab.h"

namespace ssd::matmul {

namespace gemm {

constexpr int BLOCK_ROWS = TILE_ROWS / CLUSTER;

struct Run {
    int tile;
    int begin, end; // steps
};

// The work of one cluster of BLOCKS blocks. The cluster with a tile's first step owns it. The others do their partial
// first and wait for nothing, and the owner adds their sums in order, so results repeat bit for bit.
//
// Nothing promises that all clusters are resident at once, or that they start in order. So they number themselves
// downwards as they start, and an owner waits only for higher numbers, which are running or done.
template <int BLOCKS> struct Schedule {
    Tiling tiling;
    int n_token_tile, n_step;
    unsigned * ticket;
    int own; // this cluster's number, once it has one

    static Schedule of(const Slab & slab) {
        const int n_token = slab.activations.n_token, n_column = slab.weights.n_column;
        const Tiling tiling = tile(slab.path, slab.weights.n_row, n_column, n_token, slab.layout.n_own);
        return {tiling, ceil_div(n_token, tiling.tokens), ceil_div(n_column, step_columns(slab.path)),
                slab.context.tickets, 0};
    }

    // For one thread of the cluster. The last to draw leaves the ticket at zero.
    SSD_DEVICE int draw_number() const {
        const int last = tiling.n_cluster - 1;
        return tiling.n_shared ? last - int(atomicInc(ticket, last)) : blockIdx.x / BLOCKS;
    }

    SSD_DEVICE static int rank() { return blockIdx.x % BLOCKS; }

    // Of this block. Tiles that share weights are adjacent, so that they run together.
    SSD_DEVICE int first_row(int tile) const { return (tile / n_token_tile * BLOCKS + rank()) * BLOCK_ROWS; }
    SSD_DEVICE int first_token(int tile) const { return tile % n_token_tile * tiling.tokens; }

    // Among the steps of all the shared tiles.
    SSD_DEVICE int first_step(int cluster) const {
        return tiling.n_shared ? lesser(cluster, tiling.n_sharer) * tiling.n_shared * n_step / tiling.n_sharer : 0;
    }

    template <class Work> SSD_DEVICE void for_each_run(Work work) const {
        const int last = first_step(own + 1);
        for (int step = first_step(own), tile = tiling.n_shared + own; step < last || tile < tiling.n_tile;) {
            Run run{tile, 0, n_step};
            if (step < last) {
                run = {step / n_step, step % n_step, lesser(step % n_step + last - step, n_step)};
                step += run.end - run.begin;
            } else {
                tile += tiling.n_cluster;
            }
            work(run);
        }
    }

    // For a consumer warp, after a run. Returns whether it owns the tile, and then has its whole sums. A warp's flag
    // is set while its partial is in scratch.
    template <int N> SSD_DEVICE bool fix_up(float (&sums)[N], const Slab & slab, const Run & run, int warp) const {
        const auto index = [&](int cluster) { return (cluster * BLOCKS + rank()) * CONSUMER_WARPS + warp; };
        const auto partial = [&](int cluster) {
            return slab.at<float4>(slab.layout.workspace) + index(cluster) * (TILE * WIDE_TOKENS / 4) + lane();
        };
        int * const flags = slab.at<int>(slab.layout.flags);
        if (run.begin > 0) {
            float4 * const quads = partial(own);
            SSD_UNROLL
            for (int i = 0; i < N; i += 4) {
                __stcg(quads + i / 4 * WARP, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
            }
            __syncwarp();
            ptx::store_release(flags + index(own), 1, lane() == 0);
            return false;
        }
        for (int cluster = own + 1; run.end < n_step && first_step(cluster) < (run.tile + 1) * n_step; ++cluster) {
            const float4 * const quads = partial(cluster);
            ptx::await_nonzero(flags + index(cluster));
            SSD_UNROLL
            for (int i = 0; i < N; i += 4) {
                const float4 given = __ldcg(quads + i / 4 * WARP);
                sums[i] += given.x;
                sums[i + 1] += given.y;
                sums[i + 2] += given.z;
                sums[i + 3] += given.w;
            }
            flags[index(cluster)] = 0;
        }
        return true;
    }
};

} // namespace gemm

namespace grouped {

// A block's rows of an expert, and a tile of its assignments.
struct Item {
    TokenTile tile;
    int first_group; // of GROUP_ROWS outputs
    int n_step;      // 0 where the id is out of range
};

struct Schedule : Job<Layout> {
    const char * operands;
    const int * order;

    SSD_ANYWHERE int out_pitch() const {
        return epilogue.hands_over() ? int(operand_pitch(weights.n_row)) : weights.n_row;
    }
    int n_block(int block_rows) const {
        return int(lesser<int64_t>(int64_t(layout.most_tiles) * ceil_div(out_pitch(), block_rows), layout.n_processor));
    }

    // A group's outputs are adjacent in memory. So where they are operands, its four runs of 16 rows are spread over
    // a step.
    SSD_DEVICE int first_row(int group) const {
        return epilogue.hands_over() ? group / 2 * STEP + group % 2 * TILE : group * GROUP_ROWS;
    }
    SSD_DEVICE int run_stride() const { return epilogue.hands_over() ? STEP / 4 : TILE; }

    SSD_DEVICE const char * weights_of(const Item & item) const {
        return weights.data + item.tile.expert * weights.expert_bytes;
    }

    // The tile's last stands for any past it.
    SSD_DEVICE int assignment(const TokenTile & tile, int i) const {
        return order[tile.first + lesser(i, tile.count - 1)];
    }

    // Items that share operands or weights are adjacent, so that they run together. A tile's last item may have
    // fewer rows, so blocks that would always get the same one of a tile take them in turn.
    template <int ROWS = BLOCK_ROWS, class Work> SSD_DEVICE void for_each_item(Work work) const {
        const int per_tile = ceil_div(out_pitch(), ROWS), n_tile = __shfl_sync(ALL_LANES, *at<int>(layout.n_tile), 0);
        const int tile_stride = gridDim.x / per_tile, part_stride = gridDim.x % per_tile;
        for (int i = blockIdx.x / per_tile, part = blockIdx.x % per_tile; i < n_tile;) {
            const TokenTile read = at<TokenTile>(layout.tiles)[i];
            // The shuffles tell the compiler that these are uniform.
            const TokenTile tile{__shfl_sync(ALL_LANES, read.expert, 0), read.first,
                                 __shfl_sync(ALL_LANES, read.count, 0)};
            work(Item{tile, part * (ROWS / GROUP_ROWS),
                      tile.expert < routing.n_expert ? ceil_div(weights.n_column, STEP) : 0});
            part += greater(part_stride, 1);
            i += tile_stride + (part >= per_tile && part_stride > 0);
            part -= part >= per_tile ? per_tile : 0;
        }
    }
};

// With the launch that rounds the operands, unless `is_prepared` says that scratch has them.
void multiply_int8(const Schedule & job, bool is_prepared);

} // namespace grouped

namespace split_k {

// A place in a block's run of steps.
struct Cursor {
    SSD_DEVICE Cursor(const Layout & l, int block)
        : row_tile(block * l.block_steps / l.n_step), step(block * l.block_steps % l.n_step),
          n_left(lesser(l.block_steps, l.n_row_tile * l.n_step - block * l.block_steps)) {}

    SSD_DEVICE void advance(const Layout & l, int n_stage) {
        --n_left;
        stage = stage + 1 == n_stage ? 0 : stage + 1;
        if (++step == l.n_step) {
            step = 0;
            ++row_tile;
        }
    }

    int row_tile, step, n_left, stage = 0;
};

// With experts, read "assignment" for "token".
struct WarpTokens {
    int own;    // the lane's token in the first tile. In each further tile it is TILE_TOKENS more.
    int count;  // from the warp's first token on; 0 where it has none
    int expert; // 0 for a dense product
};

SSD_DEVICE WarpTokens tokens_from(int first, int most, int n_token) {
    return {first + lane_row(), lesser(most, n_token - first), 0};
}

// An expert's assignments go in tiles, in their order. Gives the tile that `first` begins, if it begins one. There are
// at most MOST_ASSIGNMENTS.
SSD_DEVICE WarpTokens assignments_from(int first, const Routing & r) {
    const int id = id_of(r, first);
    WarpTokens tile{first, 0, id};
    int n_before = 0;
    unsigned same = 0; // bit i is for the assignment i WARP + lane. No load waits for another.
#pragma unroll 8
    for (int start = 0; start < r.n_assignment(); start += WARP) {
        const int assignment = start + lane(), other = id_of(r, lesser(assignment, r.n_assignment() - 1));
        same |= unsigned(assignment < r.n_assignment() && other == id) << start / WARP;
    }
    for (int start = 0; start < r.n_assignment(); start += WARP, same >>= 1) {
        const int assignment = start + lane();
        const bool is_same = same & 1;
        n_before += __popc(__ballot_sync(ALL_LANES, is_same && assignment < first));
        for (unsigned rest = __ballot_sync(ALL_LANES, is_same && assignment >= first); rest && tile.count < TILE_TOKENS;
             rest &= rest - 1) {
            tile.own = tile.count++ == lane_row() ? start + __ffs(rest) - 1 : tile.own;
        }
    }
    tile.count = n_before % TILE_TOKENS || unsigned(id) >= unsigned(r.n_expert) ? 0 : tile.count;
    return tile;
}

} // namespace split_k
} // namespace ssd::matmul
