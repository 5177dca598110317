// What the dense kernels on mma.sync share. A block persists, and takes runs of tiles with 128 rows and
// 128 or 256 tokens. A consumer warp has two stripes of 16 rows, and half of the tokens.

#pragma once

#include "matmul/cuda/epilogue.cuh"

namespace ssd::matmul::gemm {

using Blocks = Schedule<1>;
template <int TOKENS> using WarpSums = float[2][TOKENS / 2]; // for each stripe, as in engines.cuh

// Calls multiply(sums, run) for each run, and stores the tiles that the block owns. `spare` is shared memory.
template <int TOKENS, class Multiply>
SSD_DEVICE void take_runs(const Slab & slab, Blocks & schedule, int & spare, Multiply multiply) {
    constexpr int ROW_WARPS = BLOCK_ROWS / (2 * TILE), WARP_TOKENS = TOKENS * ROW_WARPS / CONSUMER_WARPS;
    if (threadIdx.x == 0) {
        spare = schedule.draw_number();
    }
    __syncthreads();
    ptx::release_next_launch(); // which draws from the same ticket
    schedule.own = __shfl_sync(ALL_LANES, spare, 0);
    ptx::await_previous_launch();

    const int role = warp();
    schedule.for_each_run([&](const Run & run) {
        WarpSums<WARP_TOKENS> sums = {};
        multiply(sums, run);
        __syncthreads();
        if (role < CONSUMER_WARPS && schedule.fix_up(reinterpret_cast<float (&)[WARP_TOKENS]>(sums), slab, run, role)) {
            SSD_UNROLL
            for (int stripe = 0; stripe < 2; ++stripe) {
                store<false>(sums[stripe], slab, schedule.first_token(run.tile) + role / ROW_WARPS * WARP_TOKENS,
                             schedule.first_row(run.tile), (role % ROW_WARPS * 2 + stripe) * TILE + 2 * lane_row(),
                             role);
            }
        }
    });
}

} // namespace ssd::matmul::gemm
