// How a short mixer is cut into blocks, and what it keeps in scratch between its two launches.

#pragma once

#include "ops/delta_net/short_delta_net/problem.h"
#include "runtime/chain.h"

#include <string>

namespace ssd::short_delta_net {

constexpr int NARROW = 32, WIDE = 64; // value channels in a block

constexpr int SHORT_TILE = 4, LONG_TILE = 8; // tokens that a block takes at once

inline int tile_tokens(int n_token) { return n_token == 1 ? 1 : n_token <= SHORT_TILE ? SHORT_TILE : LONG_TILE; }

struct Plan {
    int block_channels; // of one head
    Link mixing, committing;

    // Offsets in scratch.
    int64_t outputs, factors; // float [n_seq][n_token][d_inner], before the norm and of the norm
    int64_t histories;        // float [n_seq][n_window][history_size]
    int64_t crossed;          // int [n_seq]
    int64_t waiting_states;   // where the problem needs them and has no place for them
    int64_t scratch_bytes;
};

// Throws an Error for sizes that the kernel lacks. `block_channels` is 0 to have it chosen.
Plan plan(const Problem & problem, const Card & card, int block_channels = 0);
std::string describe(const Problem & problem, const Plan & plan);

} // namespace ssd::short_delta_net
