// Chooses how to run a matvec: a skinny product of one token, dense or of experts.

#pragma once

#include "ops/skinny/problem.h"
#include "runtime/chain.h"

#include <optional>
#include <string>

namespace ssd::skinny {

// A thread has THREAD_COLUMNS of every row that it takes. A *team* of lanes adds up its products by shuffles.
constexpr int THREAD_COLUMNS = 32, TEAM_LANES = 8;
constexpr int PASS_ROWS = 2; // that a thread takes at once
constexpr int MOST_MATVEC_WARPS = 32, MOST_MATVEC_STAGES = 16;
constexpr int SLICE_BYTES = 80; // of a thread's columns of the token, in shared memory

// A block works on one *output*: a token's row of the result, or an assignment's. A *segment* is one of the matrices
// whose products it adds up for that, each with its own row of activations.
struct MatvecPlan {
    static constexpr const char * PATH = "matvec";

    int n_output, n_segment;
    int n_block;     // for each output. They share its rows evenly.
    int row_threads; // for a segment's row; a multiple of TEAM_LANES
    int n_abreast;   // rows that the block's threads cover
    int n_warp;      // that multiply. One more fetches.
    int stage_rows, n_stage;
    int n_early;       // stages that the token does not lie over
    int segment_bytes; // of a stage

    // Offsets in shared memory, after the stages. The token may lie over the last of those.
    int slices, squares; // of the token, and a float for each NORM_SEGMENT of it
    int parts;           // float [row][part_pitch], with a sum for each of its teams
    int part_pitch;
    int barriers;
    int shared_bytes;

    bool has_tma;
    Link link;

    SSD_ANYWHERE int row_teams() const { return n_segment * row_threads / TEAM_LANES; }
};

// Empty where a block would be too large.
std::optional<MatvecPlan> plan_matvec(int n_column, const Product & product, int n_token, int n_output, int n_segment,
                                      const Card & card);
std::string describe(const MatvecPlan & plan);

} // namespace ssd::skinny
