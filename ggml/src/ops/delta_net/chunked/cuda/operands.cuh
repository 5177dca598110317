// Where a lane points ldmatrix, for the 16 x 16 tiles of a TokenMatrix in shared memory.

#pragma once

#include "arch/tiles.cuh"
#include "ops/delta_net/chunked/layouts.h"

namespace ssd::delta_net::chunked {

using namespace cuda;

constexpr int TOKEN_TILES = CHUNK / TILE, KEY_TILES = HEAD_DIM / TILE;

// Which half of a tile the second of its four 8 x 8 matrices is in. A right operand that sums over channels has
// CHANNELS. A left operand has TOKENS, and so has a right one that sums over tokens, which is loaded transposed.
enum class Second { CHANNELS, TOKENS };

template <Second SECOND> SSD_DEVICE uint32_t tile_offset(int token_tile, int key_tile) {
    const int near = lane() / 8 % 2 * 8, far = lane() / 16 * 8;
    const int first = SECOND == Second::TOKENS ? TokenMatrix::offset(near + lane() % 8, far)
                                               : TokenMatrix::offset(far + lane() % 8, near);
    return (first ^ key_tile % 4 * TILE * 2) + TokenMatrix::offset(token_tile * TILE, key_tile / 4 * 64);
}

// sum += a b, for the four matrices of a right operand.
SSD_DEVICE void add_product(Tile & sum, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    ptx::mma(sum.v, a, b[0], b[1]);
    ptx::mma(sum.v + 4, a, b[2], b[3]);
}

} // namespace ssd::delta_net::chunked
