// The plan of dense products of up to 8 tokens that take one launch, on tensor cores. Pure.

#pragma once

#include "matmul/problem.h"
#include "runtime/card.h"

#include <vector>

namespace ssd::matmul::few {

constexpr int MOST_TOKENS = 8;

// A consumer warp has a *panel* of the columns. A stage has a *tile* of rows, as wide as the warps' panels. A *pass*
// takes all of a block's tiles, with one panel for each warp. A paired tile has 8 rows of each matrix.
constexpr int PANEL = 256, EXACT_PANEL = 128, TILE_ROWS = 16;
constexpr int MOST_WARPS = 10, MOST_SPLITS = 9, MOST_STAGES = 12;

constexpr int LINE_UNITS = 36, BUFFER_BYTES = 2 * LINE_UNITS * 16; // through which a warp transposes two tokens
constexpr int SUM_BYTES = 32;                                      // of a warp, in each row of a stage
constexpr int STAGE_BARRIER_BYTES = 32;

// A *group* of `n_split` blocks has a run of rows, and shares their panels (split-K).
struct Cut {
    int n_split, n_pass;
};

struct Layout : Cut {
    bool is_exact;
    int n_panel;
    int n_warp; // of consumers. Two more are the reducer and the producer.
    int n_pair; // of tokens
    int n_group, first_ticket;
    int most_tiles; // of a group. A norm's squares are added up as one more.

    int panel_bytes, pitch; // of a row in a stage
    int most_skew;          // of a row's start within 16 bytes, which a stage keeps
    int sums, sums_step;    // warp w's lie in the first whole units from sums + w sums_step on
    int n_stage;
    bool has_tma;

    // Offsets in shared memory, after the stages.
    int buffers;
    int totals;  // float4 [tile][8][n_pair]
    int squares; // float [warp][MOST_TOKENS]
    int barriers, shared_bytes;

    int lone_bytes; // of shared memory, with which a block has an SM's half and a little more

    int64_t partials; // in scratch: float4 [group][tile][split][8][n_pair]

    SSD_ANYWHERE int n_block() const { return n_group * n_split; }
    SSD_ANYWHERE int tile_slots() const { return 8 * n_pair; }
    int64_t partial_bytes() const {
        return n_split > 1 ? int64_t(16) * n_block() * (most_tiles + 1) * tile_slots() : 0;
    }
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
