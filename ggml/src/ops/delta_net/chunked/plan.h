// Chooses how to run the chunked delta rule. Pure: it reads sizes, addresses and device facts, and no tensor.

#pragma once

#include "ops/delta_net/problem.h"
#include "runtime/card.h"

#include <string>

namespace ssd::delta_net::chunked {

struct Plan {
    int n_warp;  // sets of 16 value channels in a block
    int n_stage; // chunks in shared memory
    int shared_bytes;
    bool wgmma;     // and not mma.sync
    bool bulk_copy; // operands arrive by TMA, not cp.async
    bool dependent_launch;
    int segment_chunks; // the most chunks of each sequence that scratch holds at once
    int n_segment;

    // Offsets in scratch. The last three are -1 where they are not needed.
    int64_t key_operands, head_operands;
    int64_t value_history; // [n_seq][CONV_HISTORY][n_head][HEAD_DIM]
    int64_t first_states;  // [n_seq][n_head][HEAD_DIM][HEAD_DIM], as one sequence may write the slot that another reads
    int64_t output;        // [n_seq][n_token][n_head][HEAD_DIM], for a norm where the problem has no `out`
    int64_t scratch_bytes;
};

// Throws an Error that is INVALID for a wrong size, and UNSUPPORTED with the reason where there is no kernel.
// An `n_warp` of 1, 2 or 4 asks for blocks of that many, and 0 leaves the choice to the plan.
Plan plan(const Problem & problem, const Card & card, int n_warp = 0);

std::string describe(const Problem & problem, const Plan & plan);

} // namespace ssd::delta_net::chunked
