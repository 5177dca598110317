#include "matmul/few.h"

#include "matmul/few_room.h"
#include "runtime/chain.h"
#include "runtime/error.h"

namespace ssd::matmul::few {
namespace {

constexpr int MOST_PARTIAL_BYTES = 16 << 10;      // in a block's shared memory
constexpr int MOST_ROWS = 1 << 20;                // so that the partials' offsets fit an int
constexpr int LEAST_PANEL_BYTES = 30 + SUM_BYTES; // that hold a warp's sums, wherever the row and the panel begin
constexpr int N_WEIGHED = 3;                      // numbers of splits that are compared: the least that fit
constexpr int SCHEDULERS = 4;                     // of an SM

int panels_of(const Problem & p) { return ceil_div(p.weights.n_column, panel_columns(p.weights.format())); }
int tile_outputs(const Problem & p) { return p.is_paired() ? TILE_ROWS / 2 : TILE_ROWS; }
int tiles_of(const Problem & p) { return ceil_div(p.weights.n_row, tile_outputs(p)); }
int64_t bytes_of(const Problem & p) { return p.weights.bytes() * (1 + p.is_paired()); }

// In proportion to their bytes. Each gets one at least, and no more than it has tiles.
void share_groups(const std::vector<Problem> & problems, std::vector<Layout> & layouts, int n_group) {
    int64_t bytes = 0;
    for (const Problem & p : problems) {
        bytes += bytes_of(p);
    }
    const int n_part = int(problems.size());
    int n_free = n_group;
    for (int i = 0; i < n_part; ++i) {
        n_free -= layouts[i].n_group = 1 + int(greater(n_group - n_part, 0) * bytes_of(problems[i]) / bytes);
    }
    for (; n_free > 0; --n_free) {
        int most = 0;
        for (int i = 1; i < n_part; ++i) {
            const auto load = [&](int part) { return bytes_of(problems[part]) / layouts[part].n_group; };
            most = load(i) > load(most) ? i : most;
        }
        ++layouts[most].n_group;
    }
    for (int i = 0; i < n_part; ++i) {
        layouts[i].n_group = lesser(layouts[i].n_group, tiles_of(problems[i]));
    }
}

// A warp leaves its sums in its own panel of the stage, or past the panels if those are too narrow. The pitch is odd,
// so that rows use different banks.
bool add_stages(Layout & l, const Problem & p, const Card & card) {
    const Weights & w = p.weights;
    l.rows = Shares::of(w.n_row, l.n_group);
    l.most_tiles = ceil_div(l.rows.count(0), tile_outputs(p));
    l.panel_bytes = int(w.format().row_bytes(panel_columns(w.format())));
    l.most_skew = l.panel_bytes % 16 || w.row_bytes % 16 ? 14 : 0;
    const int units = ceil_div(l.n_warp * l.panel_bytes + (l.most_skew ? 16 : 0), 16);
    const bool is_narrow = l.panel_bytes < LEAST_PANEL_BYTES;
    l.sums = is_narrow ? 16 * units : 15;
    l.sums_step = is_narrow ? SUM_BYTES : l.panel_bytes;
    l.pitch = ((units + (is_narrow ? l.n_warp * SUM_BYTES / 16 : 0)) | 1) * 16;

    const int buffer_bytes = l.is_exact ? 0 : l.n_warp * BUFFER_BYTES, square_bytes = l.n_warp * SQUARE_BYTES;
    const int partial_bytes = l.uses_scratch ? 0 : l.partial_bytes(l.most_tiles);
    const int fixed = buffer_bytes + square_bytes + partial_bytes + MOST_STAGES * STAGE_BARRIER_BYTES;
    const int n_wanted = lesser(l.most_tiles, MOST_STAGES), room = room_of(card) - fixed;
    l.n_stage = lesser(room / (TILE_ROWS * l.pitch), n_wanted);
    l.has_tma = card.has_tma();
    l.round_tiles = (l.n_warp + 1) * 32 >> l.slot_shift;
    l.buffers = l.n_stage * TILE_ROWS * l.pitch;
    if (l.uses_scratch) {
        const int n_fit = (room - l.partial_bytes(0)) / l.tile_bytes();
        l.round_tiles = lesser(l.round_tiles, n_fit);
        l.gathered_tiles = n_fit / l.round_tiles * l.round_tiles;
        l.buffers = greater(l.buffers, l.partial_bytes(lesser(l.gathered_tiles, l.most_tiles)));
    }
    l.squares = l.buffers + buffer_bytes;
    l.partials = partial_bytes ? l.squares + square_bytes : 0;
    l.barriers = l.squares + square_bytes + partial_bytes;
    l.shared_bytes = l.buffers + fixed;
    return l.n_stage >= lesser(2, n_wanted) && partial_bytes <= MOST_PARTIAL_BYTES;
}

// Microseconds, fitted to chains of three presets' layers on an H200. A stage takes as long as its bytes, or as the
// scheduler that has the most warps. Q4_K has half the instructions of other quantized types.
double cost_of(const std::vector<Problem> & problems, const std::vector<Layout> & layouts, const Card & card) {
    constexpr double BYTE_TIME = 1 / 33e3, STAGE_TIME = 0.17, WARP_TIME = 0.14, SHORT_RING = 1.1, SPLIT_TIME = 0.08;
    double most = 0;
    int n_block = 0;
    for (size_t i = 0; i < layouts.size(); ++i) {
        const Layout & l = layouts[i];
        const int length = l.is_exact || problems[i].weights.type == WeightType::Q4_K ? 1 : 2;
        const double stage = greater(BYTE_TIME * TILE_ROWS * l.n_warp * l.panel_bytes,
                                     STAGE_TIME + WARP_TIME * length * ceil_div(l.n_warp, SCHEDULERS));
        const bool is_short = l.n_stage < lesser(3, l.most_tiles);
        most =
            greater(most, l.most_tiles * stage * (is_short ? SHORT_RING : 1) + SPLIT_TIME * l.n_split + l.uses_scratch);
        n_block += l.n_block();
    }
    return most * ceil_div(n_block, card.n_processor);
}

} // namespace

std::vector<Layout> lay_out(const std::vector<Problem> & problems, Cut cut, const Card & card) {
    const Activations & a = problems[0].activations;
    const int n_panel = panels_of(problems[0]);
    Layout common{};
    static_cast<Cut &>(common) = cut;
    common.is_exact = !problems[0].weights.format().is_quantized();
    common.panels = Shares::of(n_panel, cut.n_split);
    common.lone_bytes = lone_bytes_of(card);
    common.n_warp = ceil_div(n_panel, cut.n_split);
    common.slot_shift = 3 + (a.n_token > 2) + (a.n_token > 4);
    if (cut.n_split > n_panel || common.n_warp > MOST_WARPS) {
        return {};
    }
    std::vector<Layout> layouts(problems.size(), common);
    const int n_group = card.n_processor / cut.n_split;
    share_groups(problems, layouts, cut.n_split > 1 ? lesser(n_group, N_TICKET) : n_group);
    for (size_t i = 0; i < problems.size(); ++i) {
        if (i > 0) {
            layouts[i].first_ticket = layouts[i - 1].first_ticket + layouts[i - 1].n_group;
            layouts[i].scratch = layouts[i - 1].scratch + layouts[i - 1].scratch_bytes();
        }
        if (!add_stages(layouts[i], problems[i], card)) {
            return {};
        }
    }
    return layouts;
}

std::vector<Layout> lay_out(const std::vector<Problem> & problems, const Card & card) {
    const Activations & a = problems[0].activations;
    require(a.n_token <= MOST_TOKENS && (a.prologue != Prologue::NORM || a.norm_length == a.n_column),
            "it has more than 8 tokens, or a grouped norm");
    require(has_form(a.n_column, card), "it needs Ampere or later, and rows of 256 to 32768 in multiples of 64");
    for (const Problem & p : problems) {
        require(p.weights.n_row <= MOST_ROWS, "it has more than 1048576 rows");
        require(has_type(p.weights.format()) && panels_of(p) == panels_of(problems[0]) && !p.is_grouped(),
                "there is no kernel for its type of weights");
    }

    std::vector<Layout> best;
    double least = 0;
    const int n_panel = panels_of(problems[0]);
    for (int n_split = ceil_div(n_panel, MOST_WARPS), n_fit = 0; n_split <= n_panel && n_fit < N_WEIGHED; ++n_split) {
        std::vector<Layout> layouts = n_split == 1 ? lay_out(problems, {1, false}, card) : std::vector<Layout>();
        layouts = layouts.empty() ? lay_out(problems, {n_split, true}, card) : layouts;
        n_fit += !layouts.empty();
        if (const double cost = cost_of(problems, layouts, card); cost > 0 && (best.empty() || cost < least)) {
            best = std::move(layouts);
            least = cost;
        }
    }
    require(!best.empty(), "the card has too little shared memory");
    return best;
}

} // namespace ssd::matmul::few
