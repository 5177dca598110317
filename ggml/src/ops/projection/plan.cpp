#include "ops/projection/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::projection {
namespace {

constexpr int64_t SCRATCH_LIMIT = 255'000'000;
constexpr int64_t ACTIVATION_LIMIT = 136'000'000; // leaves the rest of scratch for a useful slab of weights
constexpr int MAX_ROWS = 1 << 24;                 // so that the bytes of a token's results are an int

// The wgmma kernel's costs on an H100, in microseconds.
struct TileCosts {
    int tokens;
    double step, store, fix_up;
};
constexpr TileCosts TILE_COSTS[] = {{WIDE_TOKENS, 1.35, 4, 4}, {TILE_TOKENS, 0.85, 2.5, 2.5}};

// Whether dequantizing once and cuBLAS's faster product beat the wgmma kernel on Hopper. At 8192 tokens the host needs
// as long for the next mask as the GPU for a ubatch. cuBLAS's many launches would fill CUDA's queue, and keep it
// waiting.
constexpr bool suits_cublas(WeightType type, int n_token) {
    return type == WeightType::Q6_K ? n_token >= 1024 : n_token >= 4096 && n_token < 8192;
}

Path choose_path(const Activations & a, const Product & p, std::string_view choice, const Card & card) {
    require(card.has_mma(), "the card is older than Turing");
    if (choice.substr(0, 3) == "fp8" || p.type == WeightType::F8_E4M3) {
        require(card.has_fp8(), "FP8 needs Ada or a later card");
        const bool cublas = card.has_fp8_row_scales() && p.n_row % 16 == 0 && choice != "fp8-mma";
        require(choice != "auto" || p.n_row % 16 == 0, "the host keeps 16 bits where 16 does not divide the rows");
        return choice == "fp8-scalar" ? Path::FP8_SCALAR : cublas ? Path::FP8_CUBLAS : Path::FP8_MMA;
    }
    const bool has_wgmma = card.has_wgmma() && weight_format(int(p.type))->is_scalar_quantized();
    require(has_wgmma || choice != "wgmma", "the wgmma path needs Hopper and quantized weights with no codebook");
    return choice == "wgmma" || (has_wgmma && choice != "cublas" && !suits_cublas(p.type, a.n_token)) ? Path::WGMMA
                                                                                                      : Path::CUBLAS;
}

// The size of the fewest equal slabs of at most `most`, in whole tiles.
int slab(int total, int64_t most, int tile) {
    const int n_tile = ceil_div(total, tile);
    return ceil_div(n_tile, ceil_div(n_tile, int(lesser<int64_t>(most / tile, n_tile)))) * tile;
}

} // namespace

Tiling tile(int n_row, int n_column, int n_token, int n_processor) {
    const int n_cluster = greater(n_processor / CLUSTER, 1), n_step = ceil_div(n_column, STEP);
    Tiling best{};
    double least = 0;
    for (const TileCosts & cost : TILE_COSTS) {
        const int n_tile = ceil_div(n_row, TILE_ROWS) * ceil_div(n_token, cost.tokens), n_left = n_tile % n_cluster;
        const double whole = n_step * cost.step + cost.store;
        const auto consider = [&](double last_wave, const Tiling & tiling) {
            if (const double time = n_tile / n_cluster * whole + last_wave; best.n_tile == 0 || time < least) {
                best = tiling;
                least = time;
            }
        };
        consider(n_left ? whole : 0, {cost.tokens, n_tile, lesser(n_tile, n_cluster), 0, 0});
        // A tile's owner adds the other parts one after another.
        for (int n_part = 2; n_left > 0 && n_part <= n_step && n_left * (n_part - 1) < n_cluster; ++n_part) {
            const int n_sharer = lesser(n_left * n_part, n_cluster);
            const int n_fix_up = n_part + (n_sharer % n_left != 0);
            consider(ceil_div(n_left * n_step, n_sharer) * cost.step + cost.store + n_fix_up * cost.fix_up,
                     {cost.tokens, n_tile, n_tile > n_cluster ? n_cluster : n_sharer, n_left, n_sharer});
        }
    }
    return best;
}

Plan plan(const Activations & a, const Product & p, std::string_view choice, const Card & card) {
    require(a.n_column <= MAX_COLUMNS, "its rows are longer than 32768");
    require(p.n_row <= MAX_ROWS, "it has too many rows");
    require(a.n_column % 32 == 0 && p.n_row % 4 == 0,
            "it needs columns in multiples of 32, and rows in multiples of 4");
    Plan plan{};
    plan.path = choose_path(a, p, choice, card);
    plan.n_processor = card.n_processor;
    plan.encoding = plan.path == Path::WGMMA     ? Encoding::F16_TILES
                    : plan.path != Path::CUBLAS  ? Encoding::FP8_ROWS
                    : p.type == WeightType::BF16 ? Encoding::BF16_ROWS
                                                 : Encoding::F16_ROWS;
    const int element_bytes = plan.encoding == Encoding::FP8_ROWS ? 1 : 2;
    const int64_t token_bytes = round_up(a.n_column, STEP) * element_bytes;
    plan.slab_tokens = slab(a.n_token, ACTIVATION_LIMIT / (token_bytes + 4), WIDE_TOKENS);

    ScratchCursor cursor;
    plan.flags = cursor.take(card.n_processor * CONSUMER_WARPS * 4);
    plan.token_scales = cursor.take(plan.slab_tokens * 4);
    plan.activations = cursor.take(plan.slab_tokens * token_bytes);
    const bool uses_cublas = plan.path == Path::CUBLAS || plan.path == Path::FP8_CUBLAS;
    plan.workspace =
        cursor.take(plan.path == Path::WGMMA ? int64_t(card.n_processor) * TILE_ROWS / CLUSTER * WIDE_TOKENS * 4
                    : uses_cublas            ? CUBLAS_WORKSPACE_BYTES
                                             : 0);

    const bool as_stored = plan.path == Path::WGMMA || p.type == WeightType::F8_E4M3 ||
                           (plan.path == Path::CUBLAS && !weight_format(int(p.type))->is_quantized());
    const int64_t row_bytes = as_stored ? 0 : int64_t(a.n_column) * element_bytes;
    plan.slab_rows = slab(p.n_row, (SCRATCH_LIMIT - cursor.size()) / (row_bytes + 4), TILE_ROWS);
    plan.row_scales = cursor.take(plan.encoding == Encoding::FP8_ROWS ? plan.slab_rows * 4 : 0);
    plan.weights = cursor.take(plan.slab_rows * row_bytes);
    plan.scratch_bytes = cursor.size() + SCRATCH_ALIGNMENT;
    return plan;
}

int64_t handed_bytes(int n_token, int n_column) {
    return int64_t(round_up(n_token, WIDE_TOKENS)) * round_up(n_column, STEP) * 2;
}

bool can_hand_over(const Plan & giver, const Plan & taker, const Activations & a) {
    const int64_t bytes = handed_bytes(a.n_token, a.n_column);
    return giver.path == Path::WGMMA && taker.path == Path::WGMMA && giver.slab_rows >= a.n_column &&
           a.function == Activations::SQUARED_RELU && a.stride == a.n_column &&
           bytes + bytes / (STEP / STRIPS) <= int64_t(a.n_token) * a.n_column * 4;
}

const char * path_name(Path path) {
    constexpr const char * names[] = {"wgmma", "cublas", "fp8-cublas", "fp8-mma", "fp8-scalar"};
    return names[int(path)];
}

std::string describe(const Activations & a, const Product & p) {
    constexpr const char * functions[] = {"", ", after a norm", ", after a squared ReLU", ", after a gate"};
    return format("%d x %d %s, %d tokens%s%s", p.n_row, a.n_column, weight_format(int(p.type))->name, a.n_token,
                  functions[a.function], p.residual ? ", with a residual" : "");
}

std::string describe(const Activations & a, const Product & p, const Plan & plan) {
    return format("%s: %s; %.1f MB of scratch%s", path_name(plan.path), describe(a, p).c_str(),
                  double(plan.scratch_bytes) / 1e6, plan.gives_operands ? "; it writes the next one's operands" : "");
}

} // namespace ssd::projection
