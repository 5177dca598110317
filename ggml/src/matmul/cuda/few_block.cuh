// What the warps of a block of few.cu have in common.

#pragma once

#include "arch/stage_ring.cuh"
#include "matmul/cuda/few_operand.cuh"

namespace ssd::matmul::few {

// A stage goes from the producer (full) to the consumers (done), to the reducer (empty), and back.
struct Ring {
    const Layout & l;
    int index = 0, parity = 0;

    SSD_DEVICE uint32_t full() const {
        return ptx::shared_address(dynamic_shared()) + l.barriers + index * STAGE_BARRIER_BYTES;
    }
    SSD_DEVICE uint32_t done() const { return full() + 8; }
    SSD_DEVICE uint32_t empty() const { return full() + 16; }
    SSD_DEVICE char * stage() const { return dynamic_shared() + index * TILE_ROWS * l.pitch; }

    SSD_DEVICE void advance() {
        if (++index == l.n_stage) {
            index = 0;
            parity ^= 1;
        }
    }
};

// Its rows are those of the result.
struct Block {
    // The shuffle keeps ptxas from dividing again at the block's end.
    SSD_DEVICE Block(const Job<Layout> & job, unsigned number)
        : job(job), l(job.layout), group(__shfl_sync(ALL_LANES, number / l.n_split, 0)),
          split(number - group * l.n_split), first_row(l.rows.first(group)), n_row(l.rows.count(group)) {}

    SSD_DEVICE int row_shift() const { return job.is_paired() ? 3 : 4; }
    SSD_DEVICE int tile_rows() const { return 1 << row_shift(); }
    SSD_DEVICE int n_tile() const { return (n_row + tile_rows() - 1) >> row_shift(); }
    SSD_DEVICE int n_panel() const { return l.panels.count(split); }
    SSD_DEVICE bool has_norm() const { return job.activations.prologue == Prologue::NORM; }
    SSD_DEVICE float * squares(int warp) const { return shared_at<float>(l.squares) + warp * MOST_TOKENS; }
    SSD_DEVICE int & is_owner() const { return *shared_at<int>(l.barriers + 24); }

    SSD_DEVICE char * in_scratch() const {
        return job.at<char>(l.scratch + int64_t(group) * l.partial_bytes(l.most_tiles));
    }

    // Of the lane's four sums.
    SSD_DEVICE int sums_in_stage(int warp) const {
        return lane() % 16 * l.pitch + lane() / 16 * 16 + ((l.sums + warp * l.sums_step + 15) & ~15);
    }

    const Job<Layout> & job;
    const Layout & l;
    int group, split, first_row, n_row;
};

} // namespace ssd::matmul::few
