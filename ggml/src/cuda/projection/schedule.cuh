// The work of one block of the wgmma kernel, and how blocks that share a tile add their sums.
//
// The block with a tile's first step owns it. The others do their part first and wait for nothing, and the owner adds
// their sums in order, so results repeat bit for bit.

#pragma once

#include "cuda/projection/kernels.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/tiles.cuh"

namespace ssd::cuda::projection {

struct Run {
    int tile;
    int begin, end; // steps
};

struct Schedule {
    Division division;
    int n_tile, n_token_tile, n_step;

    // Tiles that share weights are adjacent, so that they run together.
    SSD_DEVICE int first_row(int tile) const { return tile / n_token_tile * TILE_ROWS; }
    SSD_DEVICE int token_tile(int tile) const { return tile % n_token_tile; }

    // Among the steps of all the shared tiles.
    SSD_DEVICE int first_step(int block) const {
        return division.n_shared ? lesser(block, division.n_sharer) * division.n_shared * n_step / division.n_sharer
                                 : 0;
    }

    template <class Work> SSD_DEVICE void for_each_run(Work work) const {
        const int last = first_step(blockIdx.x + 1);
        for (int step = first_step(blockIdx.x), tile = division.n_shared + blockIdx.x; step < last || tile < n_tile;) {
            Run run{tile, 0, n_step};
            if (step < last) {
                run = {step / n_step, step % n_step, lesser(step % n_step + last - step, n_step)};
                step += run.end - run.begin;
            } else {
                tile += gridDim.x;
            }
            work(run);
        }
    }
};

// One consumer warp's place in scratch for a block's sums. Its flag is set while they are there.
class Handover {
  public:
    static constexpr int SUMS = TILE_ROWS * TILE_TOKENS / (CONSUMER_WARPS * WARP);

    SSD_DEVICE Handover(const Slab & slab, int block, int warp)
        : flag(slab.at<int>(slab.plan.flags) + block * CONSUMER_WARPS + warp),
          quads(slab.at<float4>(slab.plan.workspace) + (block * CONSUMER_WARPS + warp) * SUMS / 4 * WARP + lane()) {}

    SSD_DEVICE void give(const float (&sums)[2][SUMS / 2]) const {
        SSD_UNROLL
        for (int i = 0; i < SUMS / 4; ++i) {
            const float * v = &sums[i % 2][i / 2 * 4];
            __stcg(quads + i * WARP, {v[0], v[1], v[2], v[3]});
        }
        __syncwarp();
        ptx::store_release(flag, 1, lane() == 0);
    }

    SSD_DEVICE void add_to(float (&sums)[2][SUMS / 2]) const {
        ptx::await_nonzero(flag);
        SSD_UNROLL
        for (int i = 0; i < SUMS / 4; ++i) {
            const float4 given = __ldcg(quads + i * WARP);
            float * v = &sums[i % 2][i / 2 * 4];
            v[0] += given.x, v[1] += given.y, v[2] += given.z, v[3] += given.w;
        }
        __syncwarp();
        *flag = 0;
    }

  private:
    int * flag;
    float4 * quads;
};

} // namespace ssd::cuda::projection
