// Chooses how to run a decode attention. Pure: it reads sizes and device facts, and no tensor.

#pragma once

#include "arch/ring.h"
#include "ops/attention/problem.h"

namespace ssd::attention {

constexpr int NARROWEST_TILE = 16, WIDEST_TILE = 128;
constexpr int SLOTS = ring::FEW_SLOTS; // issuing copies blocks a warp, so filling more only delays the first product

// The softmax state of some of a row's keys: the weighted sum of their values, their largest logit and their total
// weight. The padding keeps the rows of a tile in different banks of shared memory.
constexpr int SOFTMAX_FLOATS = ring::DIM + 8;

// The combining kernel's warps each load a batch of states at once. More splits than that take further passes.
constexpr int MAX_COMBINE_WARPS = 8, COMBINE_BATCH = 8, COMBINE_PASS = MAX_COMBINE_WARPS * COMBINE_BATCH;

struct Plan {
    int tile_rows;
    int n_tile; // for each sequence and KV head
    int n_unit;
    int n_split;
    bool longest_first;
    double cost;
    ring::Shape ring;
    int combine_bytes;     // of shared memory, for a block of the combining kernel
    int64_t scratch_bytes; // a state for each output row and split
};

// Throws an Error that is INVALID for a wrong argument and UNSUPPORTED where the device cannot run it.
Plan plan(const AttentionProblem & problem, const ggml_ssd_attention_options & options, const Card & card);

std::string describe(const AttentionProblem & problem, const Plan & plan);

} // namespace ssd::attention
