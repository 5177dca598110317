// The plan of dense products of a small batch, of up to 128 tokens, on tensor cores. Pure.

#pragma once

#include "matmul/problem.h"
#include "runtime/card.h"

#include <vector>

namespace ssd::matmul::batch {

constexpr int MOST_TOKENS = 128, LEAST_WIDTH = 16;
constexpr int MOST_MMA_TOKENS = 32; // with no wgmma, more would not fit the registers

// A *team* of four warps has TEAM_ROWS rows, and a block's teams have a *tile*. The first half of a paired tile is the
// gate's rows, and the second is the same rows of up. A *step* has STEP columns of a tile, and four *panels* of
// operands.
constexpr int TEAM_WARPS = 4, TEAM_ROWS = 64, STEP = 256, STEP_PANELS = 4;
constexpr int LINE_BYTES = 2 * STEP / STEP_PANELS; // of a token in a panel

// By the *width*, which is the tokens rounded up to a power of two.
SSD_ANYWHERE constexpr int most_teams(int width) { return width < MOST_TOKENS ? 4 : 3; } // as registers allow
SSD_ANYWHERE constexpr int stage_panels(int width) { return lesser(MOST_TOKENS / width, STEP_PANELS); }

constexpr int MOST_STAGES = 12; // of each ring
constexpr int STAGE_BARRIER_BYTES = 64, BARRIER_BYTES = MOST_STAGES * STAGE_BARRIER_BYTES, MESSAGE_BYTES = 256;

struct Cut {
    int n_team;
    bool finishes; // or else a second launch adds up the partials
};

struct Layout : Cut {
    bool encodes;          // unless the operands are there already
    bool has_tma, has_map; // for the operands, and for the weights
    int width;
    int n_tile, n_step;
    int block_steps; // each block takes this many, tile after tile, as in stream-K
    int first_ticket;

    int step_bytes, pitch; // of a row, and of its place in a stage
    int n_operand_stage, n_weight_stage;
    int window; // quarters of a stage that are on their way at once, while the weights' ring first fills

    // Offsets in shared memory, after the operands' ring.
    int weights, barriers, shared_bytes;

    // Offsets into scratch, which begins with a scale for each token.
    int operands[2];  // [step][panel][width][LINE_BYTES], plain and interleaved; 0 where no product needs them
    int64_t partials; // float4 [tile + block][team][width / 2][32]

    SSD_ANYWHERE int n_block() const { return ceil_div(n_tile * n_step, block_steps); }
    SSD_ANYWHERE int stage_bytes() const { return n_team * TEAM_ROWS * pitch; }
    int64_t partial_bytes() const { return int64_t(4) * n_team * TEAM_ROWS * width; } // of one
    int64_t scratch_end() const { return partials + (n_tile + n_block()) * partial_bytes(); }
};

// Its operands' columns are in the order that suits Q6_K.
SSD_ANYWHERE bool is_interleaved(WeightType type) { return type == WeightType::Q6_K; }

inline bool has_form(int64_t n_column, int64_t n_token, const Card & card) {
    return card.has_async_copies() && n_token <= (card.has_wgmma() ? MOST_TOKENS : MOST_MMA_TOKENS) &&
           n_column % 64 == 0 && n_column >= STEP && n_column <= MAX_COLUMNS;
}

// For products of the same activations, which share their launches. Empty where the cut does not fit the card.
std::vector<Layout> lay_out(const std::vector<Problem> & problems, Cut cut, const Card & card);

// The fastest of those. Throws an Error that is UNSUPPORTED where there is none.
std::vector<Layout> lay_out(const std::vector<Problem> & problems, const Card & card);

} // namespace ssd::matmul::batch
