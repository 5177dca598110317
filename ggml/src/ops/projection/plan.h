// Chooses how to run a projection. Pure: it reads sizes and device facts, and no tensor.

#pragma once

#include "ops/projection/problem.h"
#include "runtime/card.h"

#include <string>
#include <string_view>

namespace ssd::projection {

// A cluster of the wgmma kernel's blocks takes TILE_ROWS rows and TILE_TOKENS or WIDE_TOKENS tokens, STEP columns at a
// time.
constexpr int CLUSTER = 2, TILE_ROWS = 256, TILE_TOKENS = 128, WIDE_TOKENS = 256, STEP = 128;
constexpr int CONSUMER_WARPS = 8, STRIPS = 8; // a strip is the part of a token's step that one wgmma reads
constexpr int64_t CUBLAS_WORKSPACE_BYTES = 32 << 20;

enum class Path {
    WGMMA,      // dequantizes tiles in registers
    CUBLAS,     // dequantizes to scratch, unless the weights have 16 bits
    FP8_CUBLAS, // these three quantize to scratch, unless the weights are F8_E4M3
    FP8_MMA,
    FP8_SCALAR, // FP8_MMA without ldmatrix, as a baseline
};

// How activations lie in scratch. Each token has a scale, which multiplies its results.
enum class Encoding {
    F16_TILES, // [tile of tokens][64 columns][token], permuted and swizzled for the wgmma kernel
    F16_ROWS,  // the scale is 1 unless the token is outside F16's range
    BF16_ROWS, // the scale is 1
    FP8_ROWS,
};

struct Plan {
    Path path;
    Encoding encoding;
    int slab_tokens, slab_rows; // the most that scratch holds at once
    int n_processor;

    // Offsets into scratch. The first three depend only on the activations and their encoding.
    int64_t flags, token_scales, activations;
    int64_t workspace; // cuBLAS's, or the wgmma kernel's partial sums
    int64_t row_scales, weights;
    int64_t scratch_bytes;

    bool takes_operands, gives_operands; // in a hand-over
};

// How the wgmma kernel's clusters of blocks share its tiles. The first `n_shared` are cut along their columns into
// equal runs of steps for `n_sharer` clusters. The others go to the clusters in turn.
struct Tiling {
    int tokens; // in a tile
    int n_tile, n_cluster, n_shared, n_sharer;
};

Tiling tile(int n_row, int n_column, int n_token, int n_processor);

// `choice` is a value of GGML_SSD_PROJECTION. Throws an Error that is UNSUPPORTED where it cannot run the product.
Plan plan(const Activations & activations, const Product & product, std::string_view choice, const Card & card);

// Handed-over operands are in Encoding::F16_TILES. They take this many bytes, and the strips' largest values follow.
int64_t handed_bytes(int n_token, int n_column);

// Whether a product with the first plan can write the operands of one with the second, which has these activations.
bool can_hand_over(const Plan & giver, const Plan & taker, const Activations & activations);

const char * path_name(Path path);
std::string describe(const Activations & activations, const Product & product);
std::string describe(const Activations & activations, const Product & product, const Plan & plan);

} // namespace ssd::projection
