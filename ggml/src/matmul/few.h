// The plan of dense products of up to 8 tokens that take one launch, on tensor cores. Pure.

#pragma once

#include "matmul/problem.h"
#include "runtime/card.h"

#include <vector>

namespace ssd::matmul::few {

constexpr int MOST_TOKENS = 8;

// A consumer warp has a *panel* of the columns. A stage has a *tile* of rows, as wide as the warps' panels. A paired
// tile has 8 rows of each matrix.
constexpr int PANEL = 256, EXACT_PANEL = 128, TILE_ROWS = 16;
constexpr int MOST_WARPS = 10, MOST_STAGES = 12;

constexpr int LINE_UNITS = 36, BUFFER_BYTES = 2 * LINE_UNITS * 16; // through which a warp transposes two tokens
constexpr int SUM_BYTES = 32;                                      // of a warp, in each row of a stage
constexpr int STAGE_BARRIER_BYTES = 32;
constexpr int SQUARE_BYTES = 4 * MOST_TOKENS; // of a warp, or a split

// A *group* of `n_split` blocks has a run of rows, and shares their panels (split-K). Their *partials*, the sums over
// each block's panels, go to scratch. A block that is alone can keep them in its shared memory.
struct Cut {
    int n_split;
    bool uses_scratch;
};

// Partials are float [split][MOST_TOKENS] of a norm's squares, and then float4 [tile][split][slot]. A *slot* has a
// tile's rows g and g + 8 for two tokens.
struct Layout : Cut {
    bool is_exact;
    int n_warp;     // of consumers. Two more are the reducer and the producer.
    int slot_shift; // a tile has 8 slots for each 1, 2 or 4 pairs of tokens
    int n_group, first_ticket;
    Shares rows, panels; // of groups, and of splits
    int most_tiles;      // of a group
    int round_tiles;     // that a block finishes at once
    int gathered_tiles;  // that it brings from scratch at once, in whole rounds

    int panel_bytes, pitch; // of a row in a stage
    int most_skew;          // of a row's start within 16 bytes, which a stage keeps
    int sums, sums_step;    // warp w's lie in the first whole units from sums + w sums_step on
    int n_stage;
    bool has_tma;

    // Offsets in shared memory, after the stages.
    int buffers;
    int squares;  // float [warp][MOST_TOKENS]
    int partials; // or 0, as those from scratch take the stages' place
    int barriers, shared_bytes;

    int lone_bytes; // of shared memory, with which a block has an SM's half and a little more

    int64_t scratch; // the offset of the groups' partials there

    SSD_ANYWHERE int n_block() const { return n_group * n_split; }
    SSD_ANYWHERE int tile_bytes() const { return 16 * n_split << slot_shift; }
    SSD_ANYWHERE int partial_bytes(int n_tile) const { return n_split * SQUARE_BYTES + n_tile * tile_bytes(); }
    int64_t scratch_bytes() const { return uses_scratch ? int64_t(n_group) * partial_bytes(most_tiles) : 0; }
};

// *Exact* weights are those that are not quantized. They share a launch only with each other.
inline bool has_type(const WeightFormat & format) { return format.type != WeightType::F32; }
inline int panel_columns(const WeightFormat & format) { return format.is_quantized() ? PANEL : EXACT_PANEL; }

inline bool has_form(int64_t n_column, const Card & card) {
    return card.has_async_copies() && n_column % 64 == 0 && n_column >= PANEL && n_column <= MAX_COLUMNS;
}

// For products of the same activations, which share the launch. Empty where the cut does not fit the card.
std::vector<Layout> lay_out(const std::vector<Problem> & problems, Cut cut, const Card & card);

// The fastest of those. Throws an Error that is UNSUPPORTED where there is none.
std::vector<Layout> lay_out(const std::vector<Problem> & problems, const Card & card);

} // namespace ssd::matmul::few
