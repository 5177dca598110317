// The tokens of a warp. With experts, read "assignment" for "token".

#pragma once

#include "matmul/cuda/routing.cuh"
#include "runtime/cuda/chained.h"

namespace ssd::matmul::split_k {

using Job = ChainedJob<Layout>;

// Applies the prologue, and writes the operands and their scales to scratch.
void encode(const Job & job, void * stream);
// Turns the partials into the result.
void finish(const Job & job, void * stream);

struct WarpTokens {
    int own;    // the lane's token in the first tile. In each further tile it is TILE_TOKENS more.
    int count;  // from the warp's first token on; 0 where it has none
    int expert; // 0 for a dense product
};

SSD_DEVICE WarpTokens tokens_from(int first, int most, int n_token) {
    return {first + lane_row(), lesser(most, n_token - first), 0};
}

// An expert's assignments go in tiles, in their order. Gives the tile that `first` begins, if it begins one.
SSD_DEVICE WarpTokens assignments_from(int first, const Routing & r) {
    const int id = id_of(r, first);
    WarpTokens tile{first, 0, id};
    int n_before = 0;
    for (int start = 0; start < r.n_assignment(); start += WARP) {
        const int assignment = start + lane();
        const bool is_same = assignment < r.n_assignment() && id_of(r, assignment) == id;
        n_before += __popc(__ballot_sync(ALL_LANES, is_same && assignment < first));
        for (unsigned rest = __ballot_sync(ALL_LANES, is_same && assignment >= first); rest && tile.count < TILE_TOKENS;
             rest &= rest - 1) {
            tile.own = tile.count++ == lane_row() ? start + __ffs(rest) - 1 : tile.own;
        }
    }
    tile.count = n_before % TILE_TOKENS || unsigned(id) >= unsigned(r.n_expert) ? 0 : tile.count;
    return tile;
}

} // namespace ssd::matmul::split_k
