#include "matmul/few_grouped.h"

#include "matmul/few_room.h"
#include "runtime/error.h"

namespace ssd::matmul::few_grouped {
namespace {

using few::BUFFER_BYTES, few::MOST_TOKENS, few::PANEL, few::TILE_ROWS;

constexpr int HALF_WARPS = 8;    // of a block that leaves half of an SM's registers
constexpr int WANTED_STAGES = 3; // with 4, and so fewer warps, nano-30b's down took 8% longer on an H100
constexpr int COST_BYTES = 16;   // of a row, for each unit of a tile's cost
constexpr int PADDED_BYTES = 512, SLACK_BYTES = 16; // decoding may read a word too many

// An SM's other loads queue behind its copies. On an H200, two stages on their way were as fast as more, and up to 6%
// faster than a whole ring. One was too few.
constexpr int WINDOW_BYTES = 36 << 10;

int panels_of(const Product & p) { return ceil_div(p.weights.n_column, PANEL); }
int stage_bytes_of(const Part & part) { return part.n_team * TILE_ROWS * part.pitch + SLACK_BYTES; }

bool has_form(const Product & p, const Card & card) {
    return few::has_form(p.weights.n_column, card) && p.weights.format().is_quantized() &&
           p.activations.prologue == Prologue::NONE && p.routing.n_expert <= MOST_EXPERTS && !p.routing.logits &&
           is_aligned(p.weights.data, 16) && is_aligned(p.up_weights, 16) &&
           (p.epilogue.is_summed || panels_of(p) <= MOST_WARPS);
}

// Adjacent rows come in one copy, unless that would put them all in the same banks. Q4_K is read 16 bytes at a time,
// which makes that harmless.
Part split_into(const Product & p, int n_split) {
    const Weights & w = p.weights;
    Part part{};
    part.n_panel = ceil_div(panels_of(p), n_split);
    part.n_split = ceil_div(panels_of(p), part.n_panel);
    part.n_team = 1;
    part.n_tile = ceil_div(w.n_row, p.is_paired() ? TILE_ROWS / 2 : TILE_ROWS);
    part.panel_bytes = int(w.format().row_bytes(PANEL));
    part.tile_cost = ceil_div(part.n_panel * part.panel_bytes, COST_BYTES);
    part.is_padded =
        part.n_split > 1 || (w.row_bytes % 64 == 0 && w.row_bytes >= PADDED_BYTES && w.type != WeightType::Q4_K);
    const bool has_skew = part.panel_bytes % 16 || w.row_bytes % 16;
    part.pitch =
        part.is_padded ? (ceil_div(part.n_panel * part.panel_bytes + 14 * has_skew, 16) | 1) * 16 : int(w.row_bytes);
    part.sharing = p.n_sharing();
    return part;
}

// With as many of the warps as fit a stage of `most_bytes`.
Part part_of(const Product & p, int most_warps, int most_bytes) {
    Part part = split_into(p, p.epilogue.is_summed ? ceil_div(panels_of(p), most_warps) : 1);
    for (int n_split = part.n_split + 1;
         p.epilogue.is_summed && part.n_panel > HALF_WARPS && stage_bytes_of(part) > most_bytes;) {
        part = split_into(p, n_split++);
    }
    part.n_team = greater(lesser(lesser(most_warps / part.n_panel, most_bytes / stage_bytes_of(part)), part.n_tile), 1);
    return part;
}

// A block's share is at most that of the most groups that the routing could make. Besides whole groups, it may have two
// pieces of each part.
std::optional<int> most_runs_of(const std::vector<Product> & products, const Layout & l) {
    int64_t cost = 0, least_cost = INT32_MAX;
    for (int i = 0; i < l.n_part; ++i) {
        const Routing & r = products[i].routing;
        const int n_group = i > 0 ? ceil_div(products[i].n_token(), MOST_TOKENS)
                                  : lesser(r.n_assignment(), r.n_expert + r.n_assignment() / MOST_TOKENS);
        const int64_t of_split = int64_t(l.parts[i].n_tile) * l.parts[i].tile_cost;
        cost += of_split * l.parts[i].n_split * n_group;
        least_cost = lesser(least_cost, of_split);
    }
    return cost < INT32_MAX / 2 ? std::optional(int(ceil_div(cost, l.n_block) / least_cost) + 2 * l.n_part)
                                : std::nullopt;
}

std::optional<Layout> lay_out(const std::vector<Product> & products, int most_warps, int room, const Card & card) {
    const Routing & r = products[0].routing;
    Layout l{};
    l.n_part = int(products.size());
    l.n_block = card.n_processor;
    l.has_tma = card.has_tma();
    l.link = Link::of_any_size(card);
    int n_slot = 0;
    for (int i = 0; i < l.n_part; ++i) {
        const Product & p = products[i];
        Part & part = l.parts[i] = part_of(p, most_warps, (room - most_warps * BUFFER_BYTES - 1024) / WANTED_STAGES);
        part.first_slot = p.epilogue.is_summed ? n_slot : 0;
        part.n_slot = n_slot = part.first_slot + part.n_split * (i == 0 ? r.n_used : 1);
        l.n_warp = greater(l.n_warp, part.n_team * part.n_panel);
        l.stage_bytes = greater(l.stage_bytes, round_up(stage_bytes_of(part), 128));
    }
    l.parts[0].n_slot = products[0].epilogue.is_summed ? n_slot : l.parts[0].n_slot;
    const std::optional<int> most_runs = most_runs_of(products, l);
    l.most_runs = most_runs.value_or(0);

    const int id_bytes = 4 * round_up(r.n_assignment(), 32);
    const int buffer_bytes = greater(l.n_warp * BUFFER_BYTES, id_bytes + 4 * round_up(r.n_expert, 32));
    const int run_bytes = l.most_runs * int(sizeof(Run));
    l.n_stage = lesser((room - buffer_bytes - run_bytes - BARRIER_BYTES) / l.stage_bytes, MOST_STAGES);
    l.window = lesser(greater(WINDOW_BYTES / l.stage_bytes, 2), l.n_stage);
    l.buffers = l.n_stage * l.stage_bytes;
    l.counts = l.buffers + id_bytes;
    l.runs = l.buffers + buffer_bytes;
    l.barriers = l.runs + run_bytes;
    l.shared_bytes = l.barriers + BARRIER_BYTES;
    return most_runs && l.n_stage >= 2 ? std::optional(l) : std::nullopt;
}

} // namespace

// Where its warps allow, a block takes half an SM, so that the downs fetch their weights beside the ups. The first
// launch takes a little more, so that its blocks cannot double up.
std::vector<Layout> lay_out(const std::vector<std::vector<Product>> & launches, const Card & card) {
    bool halves = few::shares_sms(card);
    for (const std::vector<Product> & products : launches) {
        for (const Product & p : products) {
            if (!has_form(p, card)) {
                return {};
            }
            halves &= p.epilogue.is_summed || panels_of(p) <= HALF_WARPS;
        }
    }
    std::vector<Layout> layouts;
    for (const std::vector<Product> & products : launches) {
        std::optional<Layout> l = halves ? lay_out(products, HALF_WARPS, few::room_of(card), card)
                                         : lay_out(products, MOST_WARPS, int(card.shared_bytes), card);
        if (!l) {
            return {};
        }
        l->releases_late = halves;
        l->follows = !layouts.empty();
        l->link.least_shared_bytes =
            halves && l->follows ? int(card.shared_bytes / 3) + 1024 : few::lone_bytes_of(card);
        layouts.push_back(*l);
    }
    return layouts;
}

std::string describe(const Layout & l) {
    return format("%d blocks of %d warps, with %d stages of %d tiles", l.n_block, l.n_warp + 2, l.n_stage,
                  l.parts[0].n_team);
}

} // namespace ssd::matmul::few_grouped
