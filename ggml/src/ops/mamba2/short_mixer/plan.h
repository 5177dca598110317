// How a short mixer is cut into blocks, and what it keeps in scratch between its two launches.

#pragma once

#include "ops/mamba2/short_mixer/problem.h"
#include "runtime/chain.h"

#include <string>

namespace ssd::short_mixer {

constexpr int WARP_CHANNELS = 8, MOST_BLOCK_CHANNELS = 96;

constexpr int SHORT_TILE = 4, MIDDLE_TILE = 8, LONG_TILE = 16; // tokens that a block takes at once

constexpr int tile_tokens(int d_state, int n_token) {
    return n_token <= SHORT_TILE ? SHORT_TILE : n_token <= MIDDLE_TILE || d_state > 128 ? MIDDLE_TILE : LONG_TILE;
}

struct Plan {
    int block_channels; // of one head
    int seqs_ahead;     // with one token, a block prefetches its channels' state for the sequence this much later
    Link mixing, committing;

    // Offsets in scratch.
    int64_t gated;     // float [n_seq][n_token][d_inner]
    int64_t histories; // float [n_seq][n_window][history_size]
    int64_t crossed;   // int [n_seq]
    int64_t scratch_bytes;
};

// Throws an Error for sizes that the kernels lack.
Plan plan(const Problem & problem, const Card & card);
std::string describe(const Problem & problem, const Plan & plan);

} // namespace ssd::short_mixer
