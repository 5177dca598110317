// What the grouped kernel is given, and how its blocks share that.

#pragma once

#include "matmul/cuda/grouped/operands.cuh"

namespace ssd::matmul::grouped {

// BLOCK_ROWS rows of an expert, and a tile of its assignments.
struct Item {
    TokenTile tile;
    int first_group; // of GROUP_ROWS outputs
    int n_step;      // 0 where the id is out of range
};

struct Job {
    Weights weights;
    Epilogue epilogue;
    const char * operands;
    unsigned n_sharing;
    int n_expert;
    const int * n_tile;
    const TokenTile * tiles;
    const int * order;
    Layout layout;

    SSD_ANYWHERE int out_pitch() const {
        return epilogue.hands_over() ? int(operand_pitch(weights.n_row)) : weights.n_row;
    }
    SSD_ANYWHERE int items_per_tile() const { return ceil_div(out_pitch(), BLOCK_ROWS); }

    // A group's outputs are adjacent in memory. So where they are operands, its four runs of 16 rows are spread over
    // a step.
    SSD_DEVICE int first_row(int group) const {
        return epilogue.hands_over() ? group / 2 * STEP + group % 2 * TILE : group * GROUP_ROWS;
    }
    SSD_DEVICE int run_stride() const { return epilogue.hands_over() ? STEP / 4 : TILE; }

    SSD_DEVICE const char * weights_of(const Item & item) const {
        return weights.data + item.tile.expert * weights.expert_bytes;
    }

    // Items that share operands or weights are adjacent, so that they run together.
    template <class Work> SSD_DEVICE void for_each_item(Work work) const {
        const int per_tile = items_per_tile(), n_item = __shfl_sync(ALL_LANES, *n_tile, 0) * per_tile;
        for (int i = blockIdx.x; i < n_item; i += gridDim.x) {
            const TokenTile read = tiles[i / per_tile];
            // The shuffles tell the compiler that these are uniform.
            const TokenTile tile{__shfl_sync(ALL_LANES, read.expert, 0), read.first,
                                 __shfl_sync(ALL_LANES, read.count, 0)};
            work(Item{tile, i % per_tile * CONSUMER_GROUPS,
                      tile.expert < n_expert ? ceil_div(weights.n_column, STEP) : 0});
        }
    }
};

} // namespace ssd::matmul::grouped
