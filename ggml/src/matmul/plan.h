// Chooses a product's main loop and its tiling. Pure: it reads sizes and a card's facts, and no tensor.

#pragma once

#include "matmul/batch.h"
#include "matmul/few.h"
#include "runtime/chain.h"

#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace ssd::matmul {

constexpr int STEP = 128; // columns that a stage of a ring holds

constexpr int64_t SCRATCH_LIMIT = 255'000'000;
constexpr int MOST_PARTS = 6; // products in one launch, whose parameters must fit 4 KB

enum class Path;

// The int8 engine's operands. A *line* is a token's, or an assignment's. Scratch has codes [panel][line][PANEL], then
// scales [panel][line][2], then sums [span][line][8].
namespace int8 {

constexpr int PANEL = 64, SPAN = 256, PANELS = SPAN / PANEL; // the first two count columns
constexpr int SCALE_BYTES = 8, SUM_BYTES = 16;               // of a line's panel, and of its span
constexpr int SPAN_BYTES = SPAN + PANELS * SCALE_BYTES + SUM_BYTES;

SSD_ANYWHERE constexpr int64_t line_bytes(int n_column) { return int64_t(ceil_div(n_column, SPAN)) * SPAN_BYTES; }

} // namespace int8

// A prompt's dense product.
namespace gemm {

// A cluster of the wgmma kernel's blocks takes TILE_ROWS rows and TILE_TOKENS or WIDE_TOKENS tokens.
constexpr int CLUSTER = 2, TILE_ROWS = 256, TILE_TOKENS = 128, WIDE_TOKENS = 256;
constexpr int CONSUMER_WARPS = 8, STRIPS = 8; // a strip is the part of a token's step that one wgmma reads
constexpr int64_t CUBLAS_WORKSPACE_BYTES = 32 << 20;
constexpr int PARTIAL_BYTES = TILE_ROWS / CLUSTER * WIDE_TOKENS * 4; // of a block

// Of a row in a stage of weights. A gap after each thread's two rows spreads a warp's loads over the banks. The second
// gap does so for a hand-over.
SSD_ANYWHERE constexpr int row_place(unsigned row, int units) { return (row * units + row / 2 + row / 32 * 2) * 16; }

struct Layout {
    int slab_tokens, slab_rows; // the most that scratch holds at once
    bool rewrites_weights;      // to scratch
    int n_processor, n_own;     // the card's, and those that its tiles are spread over

    // Of two products side by side, the first *leads*: it waits for the operands, and only then lets the next start.
    // That one *follows*, and waits for the first only as it ends.
    bool leads, follows;

    // Offsets into scratch. The first three depend only on the activations and their encoding.
    int64_t flags, token_scales, activations;
    int64_t workspace; // cuBLAS's, or the wgmma kernel's partial sums
    int64_t row_scales, weights;
};

// How the wgmma kernel's clusters of blocks share its tiles. The first `n_shared` are cut along their columns into
// equal runs of steps for `n_sharer` clusters (stream-K). The others go to the clusters in turn.
struct Tiling {
    int tokens; // in a tile
    int n_tile, n_cluster, n_shared, n_sharer;
    float time; // microseconds, by an H100's costs
};

// For a path with a main loop of ours that shares tiles. On `mma.sync` a cluster is one block.
Tiling tile(Path path, int n_row, int n_column, int n_token, int n_processor);

int step_columns(Path path); // that such a path's tiles are cut in

// Handed-over operands are in Encoding::F16_TILES. They take this many bytes, and the strips' largest values follow.
int64_t handed_bytes(int n_token, int n_column);

} // namespace gemm

// A prompt's grouped product.
namespace grouped {

// A block takes BLOCK_ROWS rows of one expert and a tile of its assignments.
constexpr int GROUP_ROWS = 64, CONSUMER_GROUPS = 3, BLOCK_ROWS = CONSUMER_GROUPS * GROUP_ROWS;
constexpr int MAX_EXPERTS = 4095; // their counts are in shared memory
constexpr int64_t MAX_OPERAND_BYTES = UINT32_MAX;
constexpr int SORT_THREADS = 1024, MAX_SORTERS = 32;
constexpr int MAX_STAGES = 8, BARRIER_BYTES = 2 * MAX_STAGES * 16;

// Of two tiles in int8, and of BF16's. Even routing gives an expert about a power of two, so wgmma's has some to spare.
constexpr int TILE_TOKENS = 128, NARROW_TOKENS = 48, WGMMA_TOKENS = 144, MMA_TOKENS = 64;

// On wgmma a stage has a whole block of each row where that is two steps. These are its units then, or else 0.
constexpr int whole_block_units(const WeightFormat & f) {
    return f.is_scalar_quantized() && f.block_length == 2 * STEP
               ? ceil_div(f.block_bytes + 16 - std::gcd(f.block_bytes, 16), 16)
               : 0;
}

SSD_ANYWHERE constexpr int64_t operand_pitch(int n_column) { return round_up(n_column, STEP); }

// Of a row in a stage of weights. The gaps after each 2 and 16 rows spread a warp's loads over the banks.
SSD_ANYWHERE constexpr int row_place(int row, int units) { return (row * units + row / 2 + row / 16 * 2) * 16; }

// Some of one expert's assignments, which are order[first] to order[first + count - 1].
struct alignas(16) TokenTile {
    int expert; // n_expert for the ids that are out of range
    int first, count;
};

struct Layout {
    int n_processor, n_sorter, tile_tokens, most_tiles;
    int n_operand_stage, n_weight_stage, shared_bytes;

    // Offsets into scratch, which depend only on the routing.
    int64_t counts; // int [n_sorter][n_expert + 1]
    int64_t n_tile, tiles, order, router_weights, operands;
    int64_t line_scales; // of int8 operands. Their number, and so where those lie, depends on the activations.
};

} // namespace grouped

// Few tokens on tensor cores, dense or grouped. The time goes on reading the weights, so blocks share each row's
// columns, and a last launch adds their partial sums.
namespace split_k {

constexpr int MOST_TOKENS = 127;
constexpr int MOST_ASSIGNMENTS = 1024; // each warp reads all their ids, and a lane keeps a bit for each of its own

// A warp has WARP_ROWS rows, and 1, 4 or 8 tiles of tokens. A block's warps have a *row tile*.
constexpr int WARP_ROWS = 16, TILE_TOKENS = 8, MOST_TILES = 8;
constexpr int BLOCK_WARPS = 8, TILE_ROWS = BLOCK_WARPS * WARP_ROWS;

// A stage has a step's tokens and then its weights, where `units` of 16 bytes hold a step of a row.
SSD_ANYWHERE constexpr int row_pitch(int units) { return (units | 1) * 16; } // odd, so that rows use different banks
SSD_ANYWHERE constexpr int stage_bytes(int units, int tiles) {
    return tiles * TILE_TOKENS * 2 * STEP + TILE_ROWS * row_pitch(units);
}
SSD_ANYWHERE constexpr int blocks_per_sm(int tiles) { return tiles < MOST_TILES ? 3 : 2; } // as registers allow
SSD_ANYWHERE constexpr int ring_stages(int units, int tiles) {
    return lesser(((tiles < MOST_TILES ? 74 : 96) << 10) / stage_bytes(units, tiles), 4);
}

struct Layout {
    int token_tiles; // of a block
    int n_group;     // of that many tiles. With experts there is one for each assignment, and some are idle.
    int n_output;    // tokens, or assignments
    int n_row_tile;
    int n_step;      // of a row tile
    int block_steps; // each of a group's blocks takes this many, tile after tile, as in stream-K
    int shared_bytes;

    // Offsets into scratch. All but the last depend only on the activations.
    int64_t token_scales; // float [n_token]
    int64_t activations;  // F16 [n_token][n_step][STEP]
    int64_t partials;     // float [partial][n_output][TILE_ROWS]

    // Of products that run together, the first *leads*: it waits for the operands, and only then lets the next start.
    // The others *follow*, and so need not wait.
    bool leads, follows;

    SSD_ANYWHERE int n_block() const { return ceil_div(n_row_tile * n_step, block_steps); } // of a group
    SSD_ANYWHERE int partial_of(int row_tile, int block) const {
        return row_tile + (block_steps % n_step == 0 ? 0 : block);
    }
};

} // namespace split_k

// One launch, dense or grouped, in which each token reads the weights by itself.
namespace matvec {

// A thread has THREAD_COLUMNS of every row that it takes. A *team* of lanes adds up its products by shuffles.
constexpr int THREAD_COLUMNS = 32, TEAM_LANES = 8;
constexpr int PASS_ROWS = 2; // that a thread takes at once
constexpr int MOST_WARPS = 32, MOST_STAGES = 16;
constexpr int SLICE_BYTES = 80; // of a thread's columns of the token, in shared memory
constexpr int NOTE_BYTES = 272; // of what the producer finds out for the consumers
constexpr int MOST_TOKENS = 8;  // so few seldom share an expert, and the host too would read it for each

// For a choice from logits, a lane has up to LANE_EXPERTS of them, and one of the chosen.
constexpr int LANE_EXPERTS = 16, MOST_CHOICES = 32 * LANE_EXPERTS, MOST_CHOSEN = 32;

// A softmax is left out of the order, which a bias would not allow.
inline bool can_choose(const Choice & choice, int n_expert, int n_used) {
    return n_expert <= MOST_CHOICES && n_used <= MOST_CHOSEN &&
           !(choice.gating == Gating::SOFTMAX && choice.choice_bias);
}

// A block works on one *output*: a token's row of the result, or an assignment's. A *segment* is one of the matrices
// whose products it adds up for that, each with its own row of activations. Of a paired product, rows count both the
// gate's and up's, and each has half of a stage.
struct Layout {
    int n_output, n_segment;
    int n_block;       // for each output. They share its rows evenly.
    int row_threads;   // for a segment's row; a multiple of TEAM_LANES
    int parallel_rows; // that the block's threads cover
    int n_warp;        // of consumers. One more is the producer.
    int stage_rows, n_stage;
    int n_early;       // stages that the token does not lie over
    int segment_bytes; // of a stage

    // Offsets in shared memory, after the stages. The token may lie over the last of those.
    int slices, squares; // of the token, and a float for each NORM_SEGMENT of it
    int partials;        // float [row][partial_pitch], with a sum for each of its teams
    int partial_pitch;
    int addends;  // a float for each row: its biases and residuals
    int barriers; // and after MOST_STAGES pairs of them, the producer's notes
    int shared_bytes;

    bool has_tma;
    bool is_exact; // the weights are F32, F16 or BF16, and the token stays F32

    SSD_ANYWHERE int row_teams() const { return n_segment * row_threads / TEAM_LANES; }
    SSD_ANYWHERE int all_blocks() const { return n_block * n_output; }
};

// Each output gets the fewest multiples of `unit` blocks that will do. Empty where a block would be too large.
std::optional<Layout> lay_out(const Problem & problem, int n_segment, int unit, const Card & card);

// The blocks that run at once. With one token, the other half of each SM is for the next launch.
inline int wave(int n_token, const Card & card) { return (n_token > 1 ? 2 : 1) * card.n_processor; }

} // namespace matvec

enum class Path {
    WGMMA,      // dequantizes tiles in registers
    CUBLAS,     // dequantizes to scratch, unless the weights have 16 bits
    FP8_CUBLAS, // these three quantize to scratch, unless the weights are F8_E4M3
    FP8_MMA,
    FP8_SCALAR, // FP8_MMA without ldmatrix, as a baseline
    MMA,        // as WGMMA
    INT8,
    GROUPED_WGMMA,
    GROUPED_MMA,
    GROUPED_INT8,
    SPLIT_K,
    MATVEC,
    FEW,
    BATCH,
};

// Whether a dense path's main loop is ours, and decodes weights as it loads them.
constexpr bool reads_raw_weights(Path path) { return path == Path::WGMMA || path == Path::MMA || path == Path::INT8; }

// How activations lie in scratch as operands. Each token has a scale, which multiplies its results.
enum class Encoding {
    NONE,      // the main loop reads the activations as it writes its result
    F16_TILES, // [tile of tokens][64 columns][token], permuted and swizzled for the wgmma kernel
    F16_ROWS,  // the scale is 1 unless the token is outside F16's range
    BF16_ROWS, // the scale is 1
    FP8_ROWS,
    F16_STEPS,  // rows of whole steps, each in the order in which the weights are decoded
    BF16_STEPS, // the same with no scales
    INT8_SPANS,
    F16_PANELS, // see batch::Layout, as for the next
    F16_INTERLEAVED,
};

struct Plan {
    Path path;
    Encoding encoding;
    int slab_tokens; // the most that scratch holds at once
    int64_t scratch_bytes;
    Link link;
    std::variant<gemm::Layout, grouped::Layout, split_k::Layout, matvec::Layout, few::Layout, batch::Layout> layout;
    bool joins = false; // it shares launches with the product before it, or runs beside that
};

// A prompt's loops are limited by arithmetic. Those of generation are limited by memory, take up to
// split_k::MOST_TOKENS tokens, and can be replayed. Their weights are quantized, or for a dense matvec F32, F16 or
// BF16, or on FEW anything but F32.
enum class Regime { PROMPT, GENERATION };

// `choice` is a path's name, or "auto", "on" or "fp8" as in GGML_SSD_PROJECTION. Throws an Error that is UNSUPPORTED
// where it cannot run the product. A dense product's plan does not depend on its prologue or its epilogue,
// except that a matvec with exact weights has no grouped norm.
Plan plan(const Problem & problem, Regime regime, std::string_view choice, const Card & card);

// For products of generation on one path, none of which reads or writes what another writes. As many as gain by it
// share their launches. A summed product may come last on SPLIT_K, with another's result as its residual. On
// FEW and BATCH they have the same activations.
std::vector<Plan> plan_together(const std::vector<Problem> & problems, Path path, const Card & card);

// Those of one launch.
std::vector<Plan> plans_of(const std::vector<few::Layout> & layouts, int n_token, const Card & card);
std::vector<Plan> plans_of(const std::vector<batch::Layout> & layouts, int n_token, const Card & card);

// For a prompt's dense products of the same activations, none of which reads or writes what another writes. Two
// neighbours that each leave most SMs idle run side by side, on half of them each. The second must be `is_prepared`.
std::vector<Plan> plan_side_by_side(const std::vector<Problem> & problems, std::vector<Plan> plans);

// Whether a dense product with the first plan can write the operands of one with the second and these activations.
bool can_hand_over(const Plan & giver, const Plan & taker, const Activations & activations);

const char * path_name(Path path);

// A line for the log; its words for the residuals; and its end, for a plan of generation.
std::string describe(const Problem & problem, const Plan & plan);
std::string describe_sums(const Epilogue & epilogue);
std::string describe_blocks(const Plan & plan);

} // namespace ssd::matmul
