// Chooses how to run a decode attention. Pure: it reads sizes and device facts, and no tensor.

#pragma once

#include "arch/ring.h"
#include "ops/attention/preparation.h"
#include "runtime/chain.h"

namespace ssd::attention {

// In rows of the products' left operand, which has one for each part of a packed row.
constexpr int NARROWEST_TILE = 16, WIDEST_TILE = 128;
SSD_ANYWHERE constexpr int widest_tile(int dim) { return WIDEST_TILE / count_parts(dim); } // a wider one would spill

// They take the same bytes for any head. Issuing copies blocks a warp, so filling more only delays the first product.
SSD_ANYWHERE constexpr int count_slots(int dim) { return dim < ring::DIM ? ring::MANY_SLOTS : ring::FEW_SLOTS; }

// Up to these, every block can prepare its own queries and all the new keys and values of its KV head.
constexpr int MOST_INLINE_TOKENS = ring::WARPS, WIDEST_INLINE_TILE = 64;

// Over a short cache, a block of these rows has a tile of keys *resident* in shared memory before its queries exist.
constexpr int RESIDENT_ROWS = 8, RESIDENT_SHARED_BYTES = 104 << 10;
SSD_ANYWHERE constexpr int resident_keys(int dim) { return (16 << 10) / dim; }

// The softmax state of some of a row's keys: the weighted sum of their values, their largest logit and their total
// weight. The padding keeps the rows of a tile in different banks of shared memory.
constexpr int SOFTMAX_FLOATS = ring::DIM + 8;

// The combining kernel's warps each load a batch of states at once. More splits than that take further passes.
constexpr int MAX_COMBINE_WARPS = 8, COMBINE_BATCH = 8, COMBINE_PASS = MAX_COMBINE_WARPS * COMBINE_BATCH;

struct Plan {
    int tile_rows, operand_rows;
    int n_tile; // for each sequence and KV head
    int n_unit;
    int n_split;
    bool longest_first;
    double cost;
    bool prepares_inline; // or else a preparation has a launch of its own
    bool is_resident;     // it then prepares inline, and has splits
    ring::Shape ring;
    Link attending, combining;
    int combine_bytes;     // of shared memory, for a block of the combining kernel
    int64_t prepared_q;    // its offset in scratch
    int64_t scratch_bytes; // a state for each part of an output row, and each split; and then that
};

// Throws an Error that is INVALID for a wrong argument and UNSUPPORTED where the device cannot run it.
Plan plan(const AttentionProblem & problem, const ggml_ssd_attention_options & options, const Card & card,
          const Preparation * preparation = nullptr);

constexpr const char * path_name(bool is_prepared) { return is_prepared ? "prepare+split-kv" : "split-kv"; }

std::string describe(const AttentionProblem & problem, const Plan & plan);

} // namespace ssd::attention
