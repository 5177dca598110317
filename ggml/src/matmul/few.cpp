#include "matmul/few.h"

#include "matmul/few_room.h"
#include "runtime/chain.h"
#include "runtime/error.h"

namespace ssd::matmul::few {
namespace {

constexpr int MOST_TOTAL_BYTES = 16 << 10;        // past which a product takes several waves of blocks
constexpr int LEAST_PANEL_BYTES = 30 + SUM_BYTES; // that hold a warp's sums, wherever the row and the panel begin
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
    l.most_tiles = ceil_div(ceil_div(w.n_row, l.n_group), tile_outputs(p));
    l.panel_bytes = int(w.format().row_bytes(panel_columns(w.format())));
    l.most_skew = l.panel_bytes % 16 || w.row_bytes % 16 ? 14 : 0;
    const int units = ceil_div(l.n_warp * l.panel_bytes + (l.most_skew ? 16 : 0), 16);
    const bool is_narrow = l.panel_bytes < LEAST_PANEL_BYTES;
    l.sums = is_narrow ? 16 * units : 15;
    l.sums_step = is_narrow ? SUM_BYTES : l.panel_bytes;
    l.pitch = ((units + (is_narrow ? l.n_warp * SUM_BYTES / 16 : 0)) | 1) * 16;

    const int buffer_bytes = l.is_exact ? 0 : l.n_warp * BUFFER_BYTES, square_bytes = 4 * l.n_warp * MOST_TOKENS;
    const int total_bytes = l.n_split == 1 || l.n_pass > 1 ? 16 * (l.most_tiles + 1) * l.tile_slots() : 0;
    const int fixed = buffer_bytes + total_bytes + square_bytes + MOST_STAGES * STAGE_BARRIER_BYTES;
    const int n_wanted = lesser(l.n_pass * l.most_tiles, MOST_STAGES);
    l.n_stage = lesser((room_of(card) - fixed) / (TILE_ROWS * l.pitch), n_wanted);
    l.has_tma = card.has_tma();
    l.buffers = l.n_stage * TILE_ROWS * l.pitch;
    l.totals = l.buffers + buffer_bytes;
    l.squares = l.totals + total_bytes;
    l.barriers = l.squares + square_bytes;
    l.shared_bytes = l.buffers + fixed;
    return l.n_stage >= lesser(2, n_wanted);
}

// Microseconds, fitted to chains of five presets' layers on an H100 and an H200. Each pass begins with a trip to the L2
// cache. The last block of a group finishes its tiles, a warp for each.
double cost_of(const std::vector<Layout> & layouts, int n_token, const Card & card) {
    constexpr double STAGE_TIME = 0.1, PANEL_TIME = 0.0875, LEAST_TIME = 0.55, SHORT_RING = 1.1;
    constexpr double PASS_TIME = 0.75, TOKEN_TIME = 0.08, TICKET_TIME = 0.5, FINISH_TIME = 0.2;
    constexpr int Q4_K_BYTES = 144;
    double most = 0;
    int n_block = 0;
    for (const Layout & l : layouts) {
        const bool is_short = l.n_stage < lesser(3, l.n_pass * l.most_tiles);
        const double stage = greater(STAGE_TIME + PANEL_TIME * l.n_warp, LEAST_TIME) * (is_short ? SHORT_RING : 1) *
                             greater(l.panel_bytes, Q4_K_BYTES) / Q4_K_BYTES;
        const double join = l.n_split > 1 ? TICKET_TIME + FINISH_TIME * ceil_div(l.most_tiles, l.n_warp + 1) : 0;
        most = greater(most, l.n_pass * (l.most_tiles * stage + PASS_TIME + TOKEN_TIME * n_token) + join);
        n_block += l.n_block();
    }
    return most * ceil_div(n_block, card.n_processor);
}

} // namespace

std::vector<Layout> lay_out(const std::vector<Problem> & problems, Cut cut, const Card & card) {
    const Activations & a = problems[0].activations;
    const int n_panel = panels_of(problems[0]), most_panels = ceil_div(n_panel, cut.n_split);
    Layout common{};
    common.is_exact = !problems[0].weights.format().is_quantized();
    common.n_panel = n_panel;
    common.lone_bytes = lone_bytes_of(card);
    common.n_split = cut.n_split;
    common.n_warp = ceil_div(most_panels, cut.n_pass);
    common.n_pass = ceil_div(most_panels, common.n_warp);
    common.n_pair = ceil_div(a.n_token, 2);
    if (cut.n_split > lesser(n_panel, MOST_SPLITS) || common.n_warp > MOST_WARPS) {
        return {};
    }

    int64_t total_bytes = 0;
    for (const Problem & p : problems) {
        total_bytes += int64_t(16) * tiles_of(p) * common.tile_slots();
    }
    const int n_wave = int(ceil_div(total_bytes, int64_t(MOST_TOTAL_BYTES) * card.n_processor));
    std::vector<Layout> layouts(problems.size(), common);
    share_groups(problems, layouts,
                 cut.n_split > 1 ? lesser(card.n_processor / cut.n_split, N_TICKET) : n_wave * card.n_processor);
    for (size_t i = 0; i < problems.size(); ++i) {
        if (i > 0) {
            layouts[i].first_ticket = layouts[i - 1].first_ticket + layouts[i - 1].n_group;
            layouts[i].partials = layouts[i - 1].partials + layouts[i - 1].partial_bytes();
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
        require(has_type(p.weights.format()) && panels_of(p) == panels_of(problems[0]) && !p.is_grouped(),
                "there is no kernel for its type of weights");
    }

    std::vector<Layout> best;
    double least = 0;
    const int n_panel = panels_of(problems[0]);
    for (int n_split = 1; n_split <= lesser(n_panel, MOST_SPLITS); ++n_split) {
        // The two fewest numbers of passes that fit. Fewer warps than schedulers are only a last resort.
        const int most_panels = ceil_div(n_panel, n_split);
        for (int n_pass = ceil_div(most_panels, MOST_WARPS), n_fit = 0; n_pass <= most_panels && n_fit < 2; ++n_pass) {
            if (!best.empty() && ceil_div(most_panels, n_pass) < SCHEDULERS) {
                break;
            }
            std::vector<Layout> layouts = lay_out(problems, {n_split, n_pass}, card);
            n_fit += !layouts.empty();
            if (const double cost = cost_of(layouts, a.n_token, card); cost > 0 && (best.empty() || cost < least)) {
                best = std::move(layouts);
                least = cost;
            }
        }
    }
    require(!best.empty(), "the card has too little shared memory");
    return best;
}

} // namespace ssd::matmul::few
