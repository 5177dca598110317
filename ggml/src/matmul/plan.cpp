#include "matmul/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::matmul {

constexpr const char * NOT_IN_INT8 = "the int8 path has no kernel for its type of weights";

namespace gemm {
namespace {

constexpr int64_t ACTIVATION_LIMIT = 136'000'000; // leaves the rest of scratch for a useful slab of weights
constexpr int MAX_ROWS = 1 << 24;                 // so that the bytes of a token's results are an int

// A main loop's costs on an H100, in microseconds.
struct TileCosts {
    int tokens;
    double step, store, fix_up;
};
constexpr TileCosts WGMMA_COSTS[] = {{WIDE_TOKENS, 1.35, 4, 4}, {TILE_TOKENS, 0.85, 2.5, 2.5}};
// Of these, only the steps are measured, and for MMA only the wide tiles'.
constexpr TileCosts MMA_COSTS[] = {{WIDE_TOKENS, 2.9, 6, 4}, {TILE_TOKENS, 1.8, 4, 2.5}};
constexpr TileCosts INT8_COSTS[] = {{WIDE_TOKENS, 6.6, 6, 4}, {TILE_TOKENS, 4.2, 4, 2.5}};

// Whether dequantizing once and cuBLAS's faster product beat the wgmma kernel on Hopper. At 8192 tokens the host needs
// as long for the next mask as the GPU for a ubatch. cuBLAS's many launches would fill CUDA's queue, and keep it
// waiting.
constexpr bool suits_cublas(WeightType type, int n_token) {
    return type == WeightType::Q6_K ? n_token >= 1024 : n_token >= 4096 && n_token < 8192;
}

Path choose_path(const Weights & w, int n_token, std::string_view choice, const Card & card) {
    require(card.has_mma(), "the card is older than Turing");
    if (choice.substr(0, 3) == "fp8" || w.type == WeightType::F8_E4M3) {
        require(card.has_fp8(), "FP8 needs Ada or a later card");
        const bool cublas = card.has_fp8_row_scales() && w.n_row % 16 == 0 && choice != "fp8-mma";
        require(choice != "auto" || w.n_row % 16 == 0, "the host keeps 16 bits where 16 does not divide the rows");
        return choice == "fp8-scalar" ? Path::FP8_SCALAR : cublas ? Path::FP8_CUBLAS : Path::FP8_MMA;
    }
    if (choice == "int8" || choice == "mma") {
        require(card.has_async_copies(), "it needs an Ampere card or a later one");
        require(choice == "mma" || w.format().suits_int8(), NOT_IN_INT8);
        require(w.format().is_scalar_quantized(), "the mma path needs quantized weights with no codebook");
        return choice == "mma" ? Path::MMA : Path::INT8;
    }
    const bool has_wgmma = card.has_wgmma() && w.format().is_scalar_quantized();
    require(has_wgmma || choice != "wgmma", "the wgmma path needs Hopper and quantized weights with no codebook");
    return choice == "wgmma" || (has_wgmma && choice != "cublas" && !suits_cublas(w.type, n_token)) ? Path::WGMMA
                                                                                                    : Path::CUBLAS;
}

// The size of the fewest equal slabs of at most `most`, in whole tiles.
int slab(int total, int64_t most, int tile) {
    const int n_tile = ceil_div(total, tile);
    return ceil_div(n_tile, ceil_div(n_tile, int(lesser<int64_t>(most / tile, n_tile)))) * tile;
}

Plan plan(const Weights & w, int n_token, std::string_view choice, const Card & card) {
    require(w.n_column <= MAX_COLUMNS, "its rows are longer than 32768");
    require(w.n_row <= MAX_ROWS, "it has too many rows");
    require(w.n_column % 32 == 0 && w.n_row % 4 == 0,
            "it needs columns in multiples of 32, and rows in multiples of 4");
    const Path path = choose_path(w, n_token, choice, card);
    const Encoding encoding = path == Path::INT8           ? Encoding::INT8_SPANS
                              : reads_raw_weights(path)    ? Encoding::F16_TILES
                              : path != Path::CUBLAS       ? Encoding::FP8_ROWS
                              : w.type == WeightType::BF16 ? Encoding::BF16_ROWS
                                                           : Encoding::F16_ROWS;
    const int element_bytes = encoding == Encoding::FP8_ROWS ? 1 : 2;
    const int64_t token_bytes =
        path == Path::INT8 ? int8::line_bytes(w.n_column) : round_up(w.n_column, STEP) * element_bytes;

    Layout l{};
    l.slab_tokens = slab(n_token, ACTIVATION_LIMIT / (token_bytes + 4), WIDE_TOKENS);
    l.n_processor = l.n_own = card.n_processor;
    ScratchCursor scratch;
    l.flags = scratch.take(card.n_processor * CONSUMER_WARPS * 4);
    l.token_scales = scratch.take(l.slab_tokens * 4);
    l.activations = scratch.take(l.slab_tokens * token_bytes);
    const bool uses_cublas = path == Path::CUBLAS || path == Path::FP8_CUBLAS;
    l.workspace = scratch.take(reads_raw_weights(path) ? int64_t(card.n_processor) * PARTIAL_BYTES
                               : uses_cublas           ? CUBLAS_WORKSPACE_BYTES
                                                       : 0);

    l.rewrites_weights =
        path == Path::CUBLAS ? w.format().is_quantized() : !reads_raw_weights(path) && w.type != WeightType::F8_E4M3;
    const int64_t row_bytes = l.rewrites_weights ? int64_t(w.n_column) * element_bytes : 0;
    l.slab_rows = slab(w.n_row, (SCRATCH_LIMIT - scratch.size()) / (row_bytes + 4), TILE_ROWS);
    l.row_scales = scratch.take(encoding == Encoding::FP8_ROWS ? l.slab_rows * 4 : 0);
    l.weights = scratch.take(l.slab_rows * row_bytes);
    return {path, encoding, l.slab_tokens, scratch.size() + SCRATCH_ALIGNMENT, Link::of_any_size(card), l};
}

} // namespace

int step_columns(Path path) { return path == Path::INT8 ? int8::SPAN : STEP; }

Tiling tile(Path path, int n_row, int n_column, int n_token, int n_processor) {
    const int blocks = path == Path::WGMMA ? CLUSTER : 1, tile_rows = TILE_ROWS / CLUSTER * blocks;
    const int n_cluster = greater(n_processor / blocks, 1), n_step = ceil_div(n_column, step_columns(path));
    Tiling best{};
    for (const TileCosts & cost : path == Path::WGMMA ? WGMMA_COSTS : path == Path::MMA ? MMA_COSTS : INT8_COSTS) {
        const int n_tile = ceil_div(n_row, tile_rows) * ceil_div(n_token, cost.tokens), n_left = n_tile % n_cluster;
        const double whole = n_step * cost.step + cost.store;
        const auto consider = [&](double last_wave, int n_used, int n_shared, int n_sharer) {
            if (const auto time = float(n_tile / n_cluster * whole + last_wave); best.n_tile == 0 || time < best.time) {
                best = {cost.tokens, n_tile, n_used, n_shared, n_sharer, time};
            }
        };
        consider(n_left ? whole : 0, lesser(n_tile, n_cluster), 0, 0);
        // With a whole wave among the shared tiles, none has more than two parts.
        if (const int n_shared = n_left + n_cluster; blocks == 1 && n_left > 0 && n_tile > n_cluster) {
            consider(ceil_div(n_left * n_step, n_cluster) * cost.step + cost.store + 2 * cost.fix_up, n_cluster,
                     n_shared, n_cluster);
        }
        // A tile's owner adds the other partials one after another.
        for (int n_part = 2; n_left > 0 && n_part <= n_step && n_left * (n_part - 1) < n_cluster; ++n_part) {
            const int n_sharer = lesser(n_left * n_part, n_cluster);
            const int n_fix_up = n_part + (n_sharer % n_left != 0);
            consider(ceil_div(n_left * n_step, n_sharer) * cost.step + cost.store + n_fix_up * cost.fix_up,
                     n_tile > n_cluster ? n_cluster : n_sharer, n_left, n_sharer);
        }
    }
    return best;
}

int64_t handed_bytes(int n_token, int n_column) {
    return int64_t(round_up(n_token, WIDE_TOKENS)) * round_up(n_column, STEP) * 2;
}

} // namespace gemm

namespace grouped {
namespace {

constexpr int64_t MAX_ASSIGNMENTS = 1 << 24, MAX_EXPERT_BYTES = 1 << 30; // so that offsets within one have 32 bits

constexpr int NARROW_MEAN = 40; // assignments of an expert, up to which few need a second narrow tile

int tile_tokens(Path path, const Routing & r) {
    if (path == Path::GROUPED_INT8) {
        return r.n_assignment() <= NARROW_MEAN * r.n_expert ? NARROW_TOKENS : TILE_TOKENS;
    }
    return path == Path::GROUPED_MMA ? MMA_TOKENS : WGMMA_TOKENS;
}

// Operands come from the L2 cache and weights from memory, so the weights get the room that is left.
void add_stages(Layout & l, const Weights & w, bool on_wgmma, const Card & card) {
    const int block_units = on_wgmma ? whole_block_units(w.format()) : 0;
    const int weight_bytes = row_place(BLOCK_ROWS, block_units ? block_units : w.format().staged_units);
    for (l.n_operand_stage = 3; l.n_operand_stage >= 2; --l.n_operand_stage) {
        const int fixed = BARRIER_BYTES + l.n_operand_stage * l.tile_tokens * STEP * 2;
        l.n_weight_stage = lesser(int(card.shared_bytes - fixed) / weight_bytes, MAX_STAGES);
        l.shared_bytes = fixed + l.n_weight_stage * weight_bytes;
        if (l.n_weight_stage >= (w.type == WeightType::F32 ? 1 : l.n_operand_stage)) { // never taken for its speed
            return;
        }
    }
    throw Error(GGML_SSD_UNSUPPORTED, "the card has too little shared memory for its type of weights");
}

Plan plan(const Problem & p, std::string_view choice, const Card & card) {
    const Path path = choice == "int8"                      ? Path::GROUPED_INT8
                      : choice != "mma" && card.has_wgmma() ? Path::GROUPED_WGMMA
                                                            : Path::GROUPED_MMA;
    const bool is_int8 = path == Path::GROUPED_INT8;
    const Weights & w = p.weights;
    const Routing & r = p.routing;
    const Activations & a = p.activations;
    require(card.has_async_copies(), "it needs an Ampere card or a later one");
    require(r.n_expert <= MAX_EXPERTS, "it has more than 4095 experts");
    require(int64_t(r.n_token) * r.n_used <= MAX_ASSIGNMENTS, "it is too large");
    require(w.n_column % 32 == 0 && w.n_row % 2 == 0,
            "it needs columns in multiples of 32, and an even number of rows");
    require((w.n_row + 2 * BLOCK_ROWS) * w.row_bytes <= MAX_EXPERT_BYTES, "it is too large");
    require(!is_int8 || w.format().suits_int8(), NOT_IN_INT8);
    Layout l{};
    l.n_processor = card.n_processor;
    l.tile_tokens = tile_tokens(path, r);
    l.most_tiles = r.n_assignment() / l.tile_tokens + lesser(r.n_expert + 1, r.n_assignment());
    l.n_sorter = lesser(ceil_div(r.n_assignment(), SORT_THREADS), MAX_SORTERS);

    ScratchCursor scratch;
    l.counts = scratch.take(l.n_sorter * (r.n_expert + 1) * 4);
    l.n_tile = scratch.take(4);
    l.tiles = scratch.take(l.most_tiles * int64_t(sizeof(TokenTile)));
    l.order = scratch.take(r.n_assignment() * int64_t(4));
    l.router_weights = scratch.take(r.n_assignment() * int64_t(4));
    const int64_t n_line = int64_t(a.n_token) * a.n_slot;
    l.line_scales = scratch.take(is_int8 ? n_line * 4 : 0);
    l.operands = scratch.take(is_int8            ? n_line * int8::line_bytes(a.n_column)
                              : a.is_handed_over ? 0
                                                 : n_line * operand_pitch(a.n_column) * 2);
    const int64_t bytes = scratch.size() + SCRATCH_ALIGNMENT;
    require(bytes <= SCRATCH_LIMIT, "its activations would take more than 255 MB of scratch");
    if (!is_int8) {
        add_stages(l, w, path == Path::GROUPED_WGMMA, card);
    }
    return {path, is_int8 ? Encoding::INT8_SPANS : Encoding::BF16_STEPS, a.n_token, bytes, Link::of_any_size(card), l};
}

} // namespace

} // namespace grouped

namespace split_k {
namespace {

constexpr int LEAST_STEPS = 2;    // of a block
constexpr int SHORT_RUN = 8;      // steps
constexpr int MOST_PARTIALS = 16; // of a row tile

Plan plan(const Problem & p, const Card & card) {
    const Weights & w = p.weights;
    const int n_token = p.activations.n_token;
    require(card.has_async_copies(), "the card is older than Ampere");
    require(w.format().is_quantized(), "there is no kernel for its type of weights");
    require(w.n_column % 32 == 0 && w.n_column <= MAX_COLUMNS,
            "its rows are longer than 32768, or 32 does not divide their length");

    Layout l{};
    const int n_tile = p.is_grouped() ? 1 : ceil_div(n_token, TILE_TOKENS);
    l.token_tiles = n_tile == 1 ? 1 : n_tile <= MOST_TILES / 2 ? MOST_TILES / 2 : MOST_TILES;
    l.n_output = p.n_output();
    l.n_group = p.is_grouped() ? l.n_output : ceil_div(n_tile, l.token_tiles);
    l.n_row_tile = ceil_div(w.n_row, TILE_ROWS);
    l.n_step = ceil_div(w.n_column, STEP);

    const int units = w.format().staged_units;
    l.shared_bytes = ring_stages(units, l.token_tiles) * stage_bytes(units, l.token_tiles);
    require(l.shared_bytes <= card.shared_bytes, "the card has too little shared memory");

    // One wave of blocks shares the steps evenly. Experts that fill several waves have a block for each row tile.
    const int resident = lesser(blocks_per_sm(l.token_tiles), int(card.shared_bytes / l.shared_bytes));
    const int wave = resident * card.n_processor;
    const int least_steps = lesser(greater(LEAST_STEPS, ceil_div(l.n_step, MOST_PARTIALS)), l.n_step);
    const bool is_cut = l.n_group <= wave && int64_t(l.n_row_tile) * l.n_group < (p.is_grouped() ? 2 : 8) * wave;
    l.block_steps = is_cut ? greater(ceil_div(l.n_row_tile * l.n_step, wave / l.n_group), least_steps) : l.n_step;
    // Finding its assignments and filling its ring take a block as long as several steps.
    while (!is_cut && 2 * l.block_steps <= SHORT_RUN && int64_t(l.n_block()) * l.n_group >= 4 * wave) {
        l.block_steps *= 2;
    }

    ScratchCursor scratch;
    l.token_scales = scratch.take(4 * n_token);
    l.activations = scratch.take(int64_t(2) * n_token * l.n_step * STEP);
    l.partials = scratch.take(int64_t(4) * l.partial_of(l.n_row_tile, l.n_block()) * l.n_output * TILE_ROWS);
    return {
        Path::SPLIT_K, Encoding::F16_STEPS, n_token, scratch.size() + SCRATCH_ALIGNMENT, Link::of_any_size(card), l};
}

} // namespace
} // namespace split_k

namespace matvec {
namespace {

// Four consumer warps for each of an SM's schedulers. With 480, a token of Qwen 35B took 2% longer on an H100.
constexpr int WANTED_THREADS = 512;
constexpr int STAGE_BYTES = 25 << 10, SEGMENTED_STAGE_BYTES = 37 << 10; // unless one pass needs more
constexpr int WANTED_STAGES = 3;                                        // for which stages may be smaller
constexpr int MOST_PARTIAL_BYTES = 24 << 10;
constexpr int SLACK_BYTES = 32; // a stage starts up to 15 bytes into a unit, and decoding may read a word too many
constexpr int BARRIER_BYTES = 16 * MOST_STAGES + NOTE_BYTES;
constexpr int RESERVED_BYTES = 1024; // of an SM's shared memory, for each block

// Exact rows are so long that all threads share one, four columns at a time.
int exact_row_threads(int n_column) {
    const int n_quad = n_column / 4;
    return round_up(ceil_div(n_quad, ceil_div(n_quad, WANTED_THREADS)), 32);
}

// Completes a layout that has its outputs and its threads for a row. It takes at most `most_bytes`, unless two stages
// or the token need more.
Layout with_ring(Layout l, const Problem & p, int parallel_rows, int unit, int most_bytes) {
    const Weights & w = p.weights;
    const int n_matrix = 1 + p.is_paired(), row_bytes = int(w.row_bytes), pass_rows = PASS_ROWS * parallel_rows;
    l.parallel_rows = parallel_rows;
    l.n_warp = ceil_div(parallel_rows * l.n_segment * l.row_threads, 32);
    l.partial_pitch = 4 * (ceil_div(l.row_teams(), 4) | 1);

    const int most_rows = lesser(MOST_PARTIAL_BYTES / 4 / l.partial_pitch, 32 * l.n_warp) / n_matrix;
    l.n_block = lesser(round_up(ceil_div(w.n_row, most_rows), unit), ceil_div(w.n_row, PASS_ROWS));
    const int block_rows = n_matrix * ceil_div(w.n_row, l.n_block);
    const int partial_bytes = 4 * block_rows * l.partial_pitch, addend_bytes = round_up(4 * block_rows, 16);
    const int room = (most_bytes - partial_bytes - addend_bytes - BARRIER_BYTES) / 16 * 16;

    const int wanted_bytes = lesser(l.n_segment > 1 ? SEGMENTED_STAGE_BYTES : STAGE_BYTES, room / WANTED_STAGES);
    l.stage_rows = pass_rows * greater(1, wanted_bytes / (pass_rows * l.n_segment * row_bytes));
    l.segment_bytes = n_matrix * round_up(l.stage_rows / n_matrix * row_bytes + SLACK_BYTES, 16);
    const int stage_bytes = l.n_segment * l.segment_bytes;
    const int slice_bytes = l.is_exact ? 4 * w.n_column : l.n_segment * w.n_column / THREAD_COLUMNS * SLICE_BYTES;
    const int token_bytes = slice_bytes + round_up(4 * ceil_div(w.n_column, NORM_SEGMENT), 16);
    const int kept_bytes = l.is_exact ? token_bytes : 0; // such a token is read with every row
    l.n_stage =
        lesser(greater(2, (room - kept_bytes) / stage_bytes), lesser(ceil_div(block_rows, l.stage_rows), MOST_STAGES));

    const int ring_bytes = l.n_stage * stage_bytes;
    l.partials = greater(greater(ring_bytes + kept_bytes, token_bytes), lesser(ring_bytes + token_bytes, room));
    l.slices = l.partials - token_bytes;
    l.squares = l.slices + slice_bytes;
    l.n_early = lesser(l.slices / stage_bytes, l.n_stage);
    l.addends = l.partials + partial_bytes;
    l.barriers = l.addends + addend_bytes;
    l.shared_bytes = l.barriers + BARRIER_BYTES;
    return l;
}

// A block adds up a token's experts itself, where its threads can cover a row of each.
std::optional<Plan> plan(const Problem & p, const Card & card) {
    const int n_token = p.n_token();
    const auto with_segments = [&](int n_segment) {
        return lay_out(p, n_segment, greater(1, wave(n_token, card) / (p.n_output() / n_segment)), card);
    };
    std::optional<Layout> l = p.epilogue.is_summed ? with_segments(p.routing.n_used) : std::nullopt;
    l = l ? l : with_segments(1);
    const Activations & a = p.activations;
    if (!l || n_token > MOST_TOKENS || (l->is_exact && a.prologue == Prologue::NORM && a.norm_length < a.n_column)) {
        return std::nullopt;
    }
    const Link link = Link::for_blocks(card, n_token, l->all_blocks());
    return Plan{Path::MATVEC, Encoding::NONE, p.activations.n_token, 0, link, *l};
}

} // namespace

// A block takes half an SM where another would run beside it, such as the next launch's, which fetches its weights. It
// gets fewer rows in parallel until two stages fit. Failing that, or with no such company, it has the SM to itself.
std::optional<Layout> lay_out(const Problem & p, int n_segment, int unit, const Card & card) {
    const Weights & w = p.weights;
    Layout l{};
    l.n_output = p.n_output() / n_segment;
    l.n_segment = n_segment;
    l.has_tma = card.has_tma();
    l.is_exact = !w.format().is_quantized();
    l.row_threads = l.is_exact ? exact_row_threads(w.n_column) : round_up(w.n_column / THREAD_COLUMNS, TEAM_LANES);
    if (!card.has_async_copies() || w.n_column % THREAD_COLUMNS != 0 || w.n_column > MAX_COLUMNS || n_segment > 32 ||
        int64_t(n_segment) * l.row_threads > 32 * (MOST_WARPS - 1)) {
        return std::nullopt;
    }
    const int wanted_rows = l.is_exact ? 1 : greater(1, WANTED_THREADS / (n_segment * l.row_threads));
    const Layout alone = with_ring(l, p, wanted_rows, unit, int(card.shared_bytes));
    if (card.has_dependent_launch() || p.n_token() > 1 || alone.all_blocks() > card.n_processor) {
        // It must fit beside attention's last launch, which asks for a whole half. Otherwise its blocks double up, and
        // so do all later ones: Qwen 27B lost a tenth on an H100.
        const int half = int(card.shared_bytes / 2) - RESERVED_BYTES;
        for (int parallel_rows = wanted_rows; parallel_rows > 0; --parallel_rows) {
            if (const Layout sharing = with_ring(l, p, parallel_rows, unit, half); sharing.shared_bytes <= half) {
                return sharing;
            }
        }
    }
    return alone.shared_bytes <= card.shared_bytes ? std::optional(alone) : std::nullopt;
}

} // namespace matvec

Plan plan(const Problem & p, Regime regime, std::string_view choice, const Card & card) {
    if (regime == Regime::PROMPT) {
        return p.is_grouped() ? grouped::plan(p, choice, card)
                              : gemm::plan(p.weights, p.activations.n_token, choice, card);
    }
    if (choice == "few" || choice == "batch") {
        return plan_together({p}, choice == "few" ? Path::FEW : Path::BATCH, card)[0];
    }
    const bool suits_vectors = choice == "matvec" || (choice != "mma" && (p.is_grouped() || p.n_token() == 1));
    const std::optional<Plan> by_vectors = suits_vectors ? matvec::plan(p, card) : std::nullopt;
    require(by_vectors || choice != "matvec", "a matvec's block would be too large");
    return by_vectors ? *by_vectors : split_k::plan(p, card);
}

bool can_hand_over(const Plan & giver, const Plan & taker, const Activations & a) {
    const int64_t bytes = gemm::handed_bytes(a.n_token, a.n_column);
    return giver.path == Path::WGMMA && taker.path == Path::WGMMA &&
           std::get<gemm::Layout>(giver.layout).slab_rows >= a.n_column && a.prologue == Prologue::SQUARED_RELU &&
           a.stride == a.n_column && bytes + bytes / (STEP / gemm::STRIPS) <= int64_t(a.n_token) * a.n_column * 4;
}

const char * path_name(Path path) {
    constexpr const char * NAMES[] = {"wgmma", "cublas", "fp8-cublas", "fp8-mma", "fp8-scalar", "mma", "int8",
                                      "wgmma", "mma",    "int8",       "mma",     "matvec",     "few", "batch"};
    return NAMES[int(path)];
}

std::string describe(const Problem & p, const Plan & plan) {
    constexpr const char * OUTPUTS[] = {"", "", ", then a squared ReLU", ", then a SiLU", ", then the gate"};
    const Weights & w = p.weights;
    const Epilogue & e = p.epilogue;
    const std::string shape = format("%d x %d %s", w.n_row, w.n_column, w.format().name);
    if (p.is_grouped()) {
        return format("%s: %d of %s, %d tokens x %d%s%s%s%s%s", path_name(plan.path), p.routing.n_expert, shape.c_str(),
                      p.routing.n_token, p.routing.n_used, e.scales ? ", with scales" : "",
                      e.biases ? ", with biases" : "", OUTPUTS[int(e.output)], e.is_summed ? ", then the sum" : "",
                      describe_sums(e).c_str());
    }
    const std::string blocks = std::holds_alternative<gemm::Layout>(plan.layout)
                                   ? format("%.1f MB of scratch%s", double(plan.scratch_bytes) / 1e6,
                                            plan.joins ? ", beside the one before" : "")
                                   : describe_blocks(plan);
    return format("%s: %s, %d tokens%s%s%s%s; %s%s", path_name(plan.path), shape.c_str(), p.activations.n_token,
                  PROLOGUE_WORDS[int(p.activations.prologue)], p.is_paired() ? ", with up and the gate" : "",
                  e.biases ? ", with biases" : "", describe_sums(e).c_str(), blocks.c_str(),
                  e.hands_over() ? "; it writes the next one's operands" : "");
}

std::string describe_sums(const Epilogue & e) {
    return format("%s%s%s", e.residual ? ", with a residual" : "", e.factor != 1 ? ", times a factor" : "",
                  e.second_residual ? ", with a last sum" : "");
}

std::string describe_blocks(const Plan & plan) {
    const char * const company = plan.joins ? ", together with the one before" : "";
    if (const auto * l = std::get_if<matvec::Layout>(&plan.layout)) {
        return format("%d blocks of %d warps and %d bytes, with %d stages of %d rows, %d early%s", l->all_blocks(),
                      l->n_warp + 1, l->shared_bytes, l->n_stage, l->stage_rows, l->n_early, company);
    }
    if (const auto * l = std::get_if<few::Layout>(&plan.layout)) {
        return format("%d x %d blocks of %d warps, with %d stages%s", l->n_group, l->n_split, l->n_warp + 2, l->n_stage,
                      company);
    }
    if (const auto * l = std::get_if<batch::Layout>(&plan.layout)) {
        return format("%d blocks of %d rows, each for %d of %d x %d steps, with %d stages%s", l->n_block(),
                      l->n_team * batch::TEAM_ROWS, l->block_steps, l->n_tile, l->n_step, l->n_weight_stage, company);
    }
    const auto & l = std::get<split_k::Layout>(plan.layout);
    return format("%d blocks of %d tokens, each for %d of %d x %d steps%s", l.n_block() * l.n_group,
                  l.token_tiles * split_k::TILE_TOKENS, l.block_steps, l.n_row_tile, l.n_step, company);
}

} // namespace ssd::matmul
