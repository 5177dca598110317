// The plan of experts for few tokens, on the engines of the path `few`: one launch reads each expert once for every
// eight of its tokens. Pure.

#pragma once

#include "matmul/few.h"
#include "runtime/chain.h"

#include <optional>
#include <string>

namespace ssd::matmul {

struct Context;

namespace few_grouped {

constexpr int MOST_PARTS = 2, MOST_WARPS = 16, MOST_STAGES = 12;
constexpr int MOST_EXPERTS = 1024; // a lane counts the tokens of up to 32

constexpr int SUM_SLOTS = 2, SLOT_BYTES = 512; // through which a warp passes on its sums. They lie in its buffer.
constexpr int BARRIER_BYTES = 16 * (MOST_STAGES + SUM_SLOTS);

// Routed, or dense for a shared expert. Its activations have no prologue, and its epilogue has the function: a GLU if
// it is paired, or any squared ReLU. A summed one writes its *terms* to `raw`, as [n_token][n_slot][n_row].
struct Product : Problem {
    const float *up_scales = nullptr, *up_biases = nullptr;
};

// A *group* is up to eight uses of one expert, or eight tokens of a dense product. A *team* of warps takes a tile of
// its rows, with a panel for each warp. A stage has a tile for each team.
struct Part {
    int n_split; // of a row's panels. Each split of a summed product gives a term of its own.
    int n_panel; // of a split
    int n_team;
    int n_tile;    // of an expert
    int tile_cost; // in proportion to its bytes
    int panel_bytes;
    int pitch;              // of a row in a stage
    bool is_padded;         // each row has a copy of its own, and keeps its place within 16 bytes
    int first_slot, n_slot; // among a token's rows of the result
    int sharing;            // Problem::n_sharing()
};

// Some of a group's rows, which one block takes.
struct alignas(16) Run {
    int part, expert, split;
    int first_row, end_row;
    int n_member;                  // 0 if it is past the block's share
    int members[few::MOST_TOKENS]; // assignments, or tokens
};

struct Layout {
    Part parts[MOST_PARTS]; // the routed one first
    int n_part;
    int n_block;
    int n_warp; // of consumers. Two more are the finisher and the producer.
    int n_stage, stage_bytes;
    int window;    // stages that are on their way at once
    int most_runs; // of a block
    bool has_tma;
    bool follows;       // the launch before is of the same block of experts, so the ids are there already
    bool releases_late; // the next launch, whose copies would hold up this one's first loads
    Link link;

    // Offsets in shared memory, after the stages. Until the runs are found, the ids and counts lie over the buffers.
    int buffers, counts, runs, barriers, shared_bytes;
};

struct Launch {
    Product products[MOST_PARTS];
    Layout layout;
};

// For each of a block's one or two launches. Empty where the kernel cannot run them.
std::vector<Layout> lay_out(const std::vector<std::vector<Product>> & launches, const Card & card);

std::string describe(const Layout & layout);

// A summed launch is followed by one that adds up the terms, with the routed product's epilogue. It throws an Error
// when it fails.
void multiply(const std::vector<Product> & products, const Layout & layout, const Context & context);

} // namespace few_grouped
} // namespace ssd::matmul
