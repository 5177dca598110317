// Chooses how to run the attention of a prompt. Pure.

#pragma once

#include "ops/attention/prefill/problem.h"
#include "ops/attention/preparation.h"
#include "runtime/card.h"

#include <string>

namespace ssd::prefill_attention {

// A block takes a tile of packed rows. It goes through the tiles of keys, or through every n_split-th one.
constexpr int MOST_TILE_KEYS = 128;
SSD_ANYWHERE constexpr int tile_rows(int dim) { return is_latent(dim) ? 64 : 128; }
SSD_ANYWHERE constexpr int tile_keys(int dim) { return dim > 128 ? 64 : MOST_TILE_KEYS; }

// What the mask is for a tile of rows and a tile of keys: all -inf, all 0, or anything else.
enum class MaskTile : uint8_t { EMPTY, FULL, MIXED };

constexpr int NO_ROW = -1;
constexpr int64_t MOST_KEPT_BYTES = 64 << 20;

struct Plan {
    int n_row_tile, n_key_tile; // of a sequence and a KV head
    int n_split;

    // Where many rows would each decode a cache of another type, it is first *expanded* to F16 in scratch, in the order
    // of the keys. The launches then take a slab of KV heads at a time.
    bool expands;
    int slab_heads;

    // Offsets into the kept part of scratch, which has the digest of the mask and of kv_rows.
    int64_t mask_tiles; // MaskTile [seq][row tile][key tile]
    int64_t rows;       // int [seq][key tile][key]: its row of the cache, or NO_ROW if no query sees it
    int64_t runs;       // int [seq][key tile]: the first of those rows if they are consecutive, or else NO_ROW
    int64_t kept_bytes;

    // Offsets into scratch.
    int64_t prepared_q;
    int64_t states;      // softmax states [seq][query][head of the slab][part][split]
    int64_t expanded[2]; // K and V: F16 [seq][key tile][key][KV head of the slab][dim]
    int64_t scratch_bytes;
};

// Throws an Error that is UNSUPPORTED where it cannot run the problem. An `n_split` of 0 is chosen.
Plan plan(const Problem & problem, const Card & card, const ssd::attention::Preparation * preparation, int n_split = 0);
std::string describe(const Problem & problem, const Plan & plan);

} // namespace ssd::prefill_attention
