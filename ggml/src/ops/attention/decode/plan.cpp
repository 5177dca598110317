#include "ops/attention/decode/plan.h"

#include "runtime/checks.h"
#include "runtime/scratch.h"

#include <cmath>

namespace ssd::attention {
namespace {

// Fitted on an H100 by tools/fit-attention.
constexpr ggml_ssd_attention_costs DEFAULT_COSTS = {3.6, 1.66e-5, 0.00529, 0, true};

constexpr double FULL_WAVE_SLOWING = 0.25;
constexpr int MAX_SPLIT = 1024;
constexpr int FEWEST_KEYS = 64; // for a block, where any split is weighed
constexpr int MAX_OUTPUT_ROWS = 1 << 20;
constexpr int NATURAL_ORDER_ROWS = 512;
constexpr int MOST_RESIDENT_TILES = 2; // of a block. On an H200 one gains 7 microseconds, and two gain 4 or 5.
constexpr int FEW_KEYS = 256;          // a block takes little longer for these than for none

void check(const AttentionProblem & p, const ggml_ssd_attention_options & options) {
    require_range("n_seq", p.n_seq, 1);
    require_range("n_query", p.n_query, 1);
    require_range("n_head", p.n_head, 1);
    require_range("n_kv_head", p.n_kv_head, 1);
    require_range("n_key", p.n_key, 0);
    require_range("n_split", options.n_split, 0, MAX_SPLIT);
    reject_if(p.n_head % p.n_kv_head, "n_kv_head: %d does not divide n_head, %d", p.n_kv_head, p.n_head);
    require(double(p.n_seq) * p.n_query * p.n_head <= MAX_OUTPUT_ROWS, "it has too many queries for a decode");
    const ggml_ssd_attention_costs & c = options.costs ? *options.costs : DEFAULT_COSTS;
    require_range("least_tiles", c.least_tiles, 0);
    for (const double constant : {c.block, c.combine_wave, c.combine_floor}) {
        reject_if(!(std::isfinite(constant) && constant >= 0), "costs: %g is not a time", constant);
    }
}

struct Model {
    ggml_ssd_attention_costs costs;
    int n_unit, tile_rows, n_key, n_output_row, n_processor; // a row is one part
    double tile_time;                                        // 1 for heads of 128

    // A team of warps takes as many keys at a time as its tile has rows. An idle team saves half of its time.
    double tiles_a_block(int n_split) const {
        const int step = costs.any_split ? tile_rows : ring::SLOT_ROWS;
        const double used = double(ceil_div(ceil_div(n_key, step), n_split)) * step / ring::SLOT_ROWS;
        return (used + std::ceil(used)) / 2;
    }

    // Narrow tiles wait for memory, so the last blocks of a wave slow the others.
    double crowding(double fill) const {
        return costs.any_split && tile_rows <= 2 * NARROWEST_TILE ? 1 + FULL_WAVE_SLOWING * std::pow(fill, 4) : 1;
    }

    double cost(int n_split) const {
        const int n_block = n_unit * n_split, n_wave = ceil_div(n_block, n_processor);
        const double tiles = tile_time * tiles_a_block(n_split) * crowding(double(n_block) / n_wave / n_processor);
        const double combine = greater(costs.combine_wave * ceil_div(n_output_row, n_processor), costs.combine_floor);
        const int n_combined = costs.any_split && n_split > COMBINE_PASS ? round_up(n_split, COMBINE_PASS) : n_split;
        return n_wave * (tiles + costs.block) + (n_split > 1 ? n_combined * combine : 0);
    }

    int most_splits() const {
        const int by_keys = costs.any_split
                                ? n_key / FEWEST_KEYS
                                : ceil_div(n_key, ring::SLOT_ROWS) / (costs.least_tiles ? costs.least_tiles : 2);
        return lesser(by_keys, MAX_SPLIT);
    }

    int best_split() const {
        int best = 1;
        double least = cost(1);
        for (int s = 2; s <= most_splits() && s / 2 < n_processor; s = costs.any_split ? s + 1 : 2 * s) {
            if (const double time = cost(s); time < least) {
                best = s;
                least = time;
            }
        }
        return best;
    }
};

// Combining blocks that start early would all be put on the few SMs that are idle then, and take microseconds longer.
// So each asks for so much that only its fair number fit beside an attending block. In a chain of one token
// that is just over half an SM: the next product then has one place on each, wherever attending blocks have been.
int combine_bytes(int n_block, const Plan & plan, const Card & card) {
    constexpr int NEEDED = MAX_COMBINE_WARPS * SOFTMAX_FLOATS * 4, RESERVED = 1024, GRAIN = 128;
    const int attending = plan.is_resident ? RESIDENT_SHARED_BYTES : plan.ring.shared_bytes;
    const int64_t each = (card.shared_bytes - attending) / ceil_div(n_block, card.n_processor);
    if (plan.combining.least_blocks) {
        return int(card.shared_bytes / 2);
    }
    return plan.combining.dependent_launch ? greater(int(each / GRAIN * GRAIN - RESERVED), NEEDED) : NEEDED;
}

// A wide tile reads the keys once, but takes longer. Where they are few, a prepared step has SMs to spare.
int operand_rows(const AttentionProblem & p, bool spreads, const Card & card) {
    const int n_row = p.packed_rows() * count_parts(p.dim);
    const auto fits_one_wave = [&](int rows) {
        return double(p.n_seq) * p.n_kv_head * ceil_div(n_row, rows) * ceil_div(p.n_key, FEW_KEYS) <= card.n_processor;
    };
    int rows = NARROWEST_TILE;
    while (rows < lesser(n_row, widest_tile(p.dim)) && !(spreads && fits_one_wave(rows))) {
        rows *= 2;
    }
    return rows;
}

// The split of a plan with resident keys, or less than 2 where there is none.
int resident_split(const AttentionProblem & p, const ggml_ssd_attention_options & options, const Card & card,
                   const Preparation * preparation) {
    if (!preparation || !preparation->is_settled || p.n_seq * p.n_query > MOST_INLINE_TOKENS ||
        !card.has_built_in_costs() || card.shared_bytes < 2 * RESIDENT_SHARED_BYTES) {
        return 0;
    }
    if (options.n_split) {
        return options.n_split;
    }
    const int n_unit = p.n_seq * p.n_kv_head * ceil_div(p.packed_rows(), RESIDENT_ROWS);
    const int most = lesser(card.n_processor / n_unit, COMBINE_PASS);
    const int n_tile = greater(ceil_div(p.n_key, resident_keys(p.dim)), 2);
    return n_tile <= most * MOST_RESIDENT_TILES ? ceil_div(n_tile, ceil_div(n_tile, most)) : 0;
}

} // namespace

Plan plan(const AttentionProblem & p, const ggml_ssd_attention_options & options, const Card & card,
          const Preparation * preparation) {
    check(p, options);
    Plan plan{};
    plan.ring = ring::plan("decode attention", 2, ring::FEW_SLOTS, card);
    plan.ring.n_slot = count_slots(p.dim);
    const int n_resident = resident_split(p, options, card, preparation);
    plan.is_resident = n_resident > 1;
    plan.operand_rows = plan.is_resident ? NARROWEST_TILE : operand_rows(p, preparation && !options.n_split, card);
    plan.tile_rows = plan.is_resident ? RESIDENT_ROWS : plan.operand_rows / count_parts(p.dim);
    plan.n_tile = ceil_div(p.packed_rows(), plan.tile_rows);
    plan.n_unit = p.n_seq * p.n_kv_head * plan.n_tile;
    plan.longest_first = p.causal && p.packed_rows() > NATURAL_ORDER_ROWS;

    const int n_read =
        p.causal && p.window > 0 ? int(lesser<int64_t>(p.n_key, int64_t(p.window) + p.n_query - 1)) : p.n_key;
    const int n_state = p.output_rows() * count_parts(p.dim), n_token = p.n_seq * p.n_query;
    const Model model{options.costs ? *options.costs : DEFAULT_COSTS,
                      plan.n_unit,
                      plan.operand_rows,
                      n_read,
                      n_state,
                      card.n_processor,
                      double(p.dim) / ring::DIM};
    plan.n_split = plan.is_resident ? n_resident : options.n_split ? options.n_split : model.best_split();
    plan.cost = model.cost(plan.n_split);

    // The host may put the output over the new keys and values, so the launch that reads those must not write it.
    plan.prepares_inline =
        preparation && n_token <= MOST_INLINE_TOKENS && plan.operand_rows <= WIDEST_INLINE_TILE && plan.n_split > 1;
    plan.attending = plan.is_resident ? Link::for_each_sm(card, plan.n_unit * plan.n_split) : Link::of_any_size(card);
    plan.combining = plan.is_resident ? Link::for_each_sm(card, n_state)
                     : preparation    ? Link::for_blocks(card, n_token, n_state)
                                      : Link::of_any_size(card);
    if (plan.n_split > 1) {
        plan.combine_bytes = combine_bytes(n_state, plan, card);
        plan.prepared_q = int64_t(n_state) * plan.n_split * SOFTMAX_FLOATS * 4;
    }
    const int64_t bytes = plan.prepared_q + (plan.prepares_inline ? 0 : room_for_q(p, preparation));
    plan.scratch_bytes = bytes ? bytes + SCRATCH_ALIGNMENT : 0;
    return plan;
}

std::string describe(const AttentionProblem & p, const Plan & plan) {
    return format("split-kv: %d x %d queries, %d/%d heads%s, %d keys: %d units of %d rows, split %d, %s", p.n_seq,
                  p.n_query, p.n_head, p.n_kv_head, p.dim == ring::DIM ? "" : format(" of %d", p.dim).c_str(), p.n_key,
                  plan.n_unit, plan.tile_rows, plan.n_split, plan.longest_first ? "longest first" : "natural order");
}

} // namespace ssd::attention
