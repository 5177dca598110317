// Chooses how to run a skinny product on tensor cores. It has so few tokens that the time goes on reading the weights.

#pragma once

#include "ops/skinny/problem.h"
#include "runtime/chain.h"

#include <string>

namespace ssd::skinny {

constexpr int MOST_TOKENS = 127;

// A warp has a tile of rows, and 1, 4 or 8 tiles of tokens. A *step* is STEP columns of a block's *band* of rows.
constexpr int TILE_ROWS = 16, TILE_TOKENS = 8, MOST_TILES = 8, STEP = 128;
constexpr int BLOCK_WARPS = 8, BAND_ROWS = BLOCK_WARPS * TILE_ROWS;

// A stage has a step's tokens and then its weights, where `units` of 16 bytes hold a step of a row.
SSD_ANYWHERE constexpr int row_pitch(int units) { return (units | 1) * 16; } // odd, so that rows use different banks
SSD_ANYWHERE constexpr int stage_bytes(int units, int tiles) {
    return tiles * TILE_TOKENS * 2 * STEP + BAND_ROWS * row_pitch(units);
}
SSD_ANYWHERE constexpr int blocks_per_sm(int tiles) { return tiles < MOST_TILES ? 3 : 2; } // as registers allow
SSD_ANYWHERE constexpr int ring_stages(int units, int tiles) {
    return lesser(((tiles < MOST_TILES ? 74 : 96) << 10) / stage_bytes(units, tiles), 4);
}

struct Plan {
    static constexpr const char * PATH = "mma";

    int token_tiles; // of a block
    int n_group;     // of that many tiles. With experts there is one for each assignment, and some are idle.
    int n_output;    // tokens, or assignments
    int n_band;
    int n_step;      // of a band
    int block_steps; // each of a group's blocks takes this many, band after band, as in stream-K
    int shared_bytes;
    Link link;

    // Offsets into scratch. All but the last depend only on the activations.
    int64_t token_scales; // float [n_token]
    int64_t activations;  // F16 [n_token][n_step][STEP], each step in the order in which the weights are decoded
    int64_t partial_sums; // float [part][n_output][BAND_ROWS]
    int64_t scratch_bytes;

    SSD_ANYWHERE int n_block() const { return ceil_div(n_band * n_step, block_steps); } // of a group
    SSD_ANYWHERE int part_of(int band, int block) const { return band + (block_steps == n_step ? 0 : block); }
};

// Throws an Error that is UNSUPPORTED where it cannot run the product. A dense one has no assignments.
Plan plan(const Activations & activations, const Product & product, int n_assignment, const Card & card);
std::string describe(const Plan & plan);

} // namespace ssd::skinny
