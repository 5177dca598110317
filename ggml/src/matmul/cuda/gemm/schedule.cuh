// The work of one cluster of the wgmma kernel's blocks, and the stream-K fix-up, by which clusters that share a tile
// add their sums.
//
// The cluster with a tile's first step owns it. The others do their part first and wait for nothing, and the owner adds
// their sums in order, so results repeat bit for bit.
//
// Nothing promises that all clusters are resident at once, or that they start in order. So they number themselves
// downwards as they start, and an owner waits only for higher numbers, which are running or done.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/tiles.cuh"
#include "matmul/cuda/gemm/slab.h"

namespace ssd::matmul::gemm {

constexpr int BLOCK_ROWS = TILE_ROWS / CLUSTER;

struct Run {
    int tile;
    int begin, end; // steps
};

struct Schedule {
    Tiling tiling;
    int n_token_tile, n_step;
    unsigned * ticket;
    int own; // this cluster's number, once it has one

    // For one thread of the cluster. The last to draw leaves the ticket at zero.
    SSD_DEVICE int draw_number() const {
        const int last = tiling.n_cluster - 1;
        return tiling.n_shared ? last - int(atomicInc(ticket, last)) : blockIdx.x / CLUSTER;
    }

    SSD_DEVICE static int rank() { return blockIdx.x % CLUSTER; }

    // Of this block. Tiles that share weights are adjacent, so that they run together.
    SSD_DEVICE int first_row(int tile) const { return tile / n_token_tile * TILE_ROWS + rank() * BLOCK_ROWS; }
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
};

// The place in scratch for the sums of this warp's counterpart in a cluster. Its flag is set while they are there.
class FixUp {
  public:
    SSD_DEVICE FixUp(const Slab & slab, int cluster, int warp) {
        const int index = (cluster * CLUSTER + Schedule::rank()) * CONSUMER_WARPS + warp;
        flag = slab.flags + index;
        quads = reinterpret_cast<float4 *>(slab.workspace) + index * (TILE * WIDE_TOKENS / 4) + lane();
    }

    template <int N> SSD_DEVICE void give(const float (&sums)[N]) const {
        SSD_UNROLL
        for (int i = 0; i < N; i += 4) {
            __stcg(quads + i / 4 * WARP, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        }
        __syncwarp();
        ptx::store_release(flag, 1, lane() == 0);
    }

    template <int N> SSD_DEVICE void add_to(float (&sums)[N]) const {
        ptx::await_nonzero(flag);
        SSD_UNROLL
        for (int i = 0; i < N; i += 4) {
            const float4 given = __ldcg(quads + i / 4 * WARP);
            sums[i] += given.x;
            sums[i + 1] += given.y;
            sums[i + 2] += given.z;
            sums[i + 3] += given.w;
        }
        *flag = 0;
    }

  private:
    int * flag;
    float4 * quads;
};

} // namespace ssd::matmul::gemm
