#include "matmul/batch.h"

#include "runtime/error.h"
#include "runtime/scratch.h"
#include "runtime/tickets.h"

#include <numeric>

namespace ssd::matmul::batch {
namespace {

constexpr int NEIGHBOUR_BYTES = 4 << 10; // of shared memory, for the small launches before and after
constexpr int MOST_OPERAND_STAGES = 6;

// Enough to keep an H100's memory busy. With all of the ring on its way, the loads and tickets that the loop waits for
// queue behind it for microseconds.
constexpr int WINDOW_BYTES = 36 << 10;

// The operands come from the L2 cache and the weights from memory, so the weights get the room that is left. The pitch
// is odd, so that rows use different banks.
bool add_stages(Layout & l, const Weights & w, const Card & card) {
    l.step_bytes = int(w.format().row_bytes(STEP));
    const int most_skew = 16 - std::gcd(std::gcd(l.step_bytes, int(w.row_bytes)), 16);
    l.pitch = (ceil_div(l.step_bytes + most_skew, 16) | 1) * 16;
    l.has_tma = card.has_tma();
    l.has_map = l.has_tma && w.row_bytes % 4 == 0 && w.n_row % TEAM_WARPS == 0;
    l.window = WINDOW_BYTES * TEAM_WARPS / l.stage_bytes();

    const int operand_bytes = stage_panels(l.width) * l.width * LINE_BYTES, fixed = BARRIER_BYTES + MESSAGE_BYTES;
    const int room = int(card.shared_bytes) - fixed - (card.has_dependent_launch() ? NEIGHBOUR_BYTES : 0);
    for (int n_least = l.width == MOST_TOKENS ? 4 : 3; n_least >= 2; --n_least) {
        if (const int n_fit = (room - n_least * operand_bytes) / l.stage_bytes(); n_fit >= 2) {
            l.n_weight_stage = lesser(lesser(n_fit, l.block_steps), MOST_STAGES);
            const int ring_bytes = l.n_weight_stage * l.stage_bytes();
            l.n_operand_stage = lesser((room - ring_bytes) / operand_bytes, MOST_OPERAND_STAGES);
            l.weights = l.n_operand_stage * operand_bytes;
            l.barriers = l.weights + ring_bytes;
            l.shared_bytes = l.barriers + fixed;
            return true;
        }
    }
    return false;
}

// Shares one wave of blocks, so that the block with the most bytes has few.
void share_blocks(std::vector<Layout> & layouts, const std::vector<Problem> & problems, int n_free) {
    const auto load = [&](size_t i) { return (layouts[i].block_steps + 1) * problems[i].weights.row_bytes; };
    int64_t n_step = 0;
    for (const Layout & l : layouts) {
        n_step += l.n_tile * l.n_step;
    }
    for (Layout & l : layouts) { // too few, or just enough
        l.block_steps = int(greater<int64_t>(n_step / n_free / (layouts.size() > 1 ? 2 : 1), 1));
    }
    for (;;) {
        int n_block = 0, lightest = -1;
        for (size_t i = 0; i < layouts.size(); ++i) {
            n_block += layouts[i].n_block();
            lightest = layouts[i].n_block() > 1 && (lightest < 0 || load(i) < load(lightest)) ? int(i) : lightest;
        }
        if (n_block <= n_free || lightest < 0) {
            return;
        }
        ++layouts[lightest].block_steps;
    }
}

// In about microseconds. It is fitted to choose well among the cuts of eleven shapes on an H200, and only ranks them. A
// team's decoding and its products overlap little. One block reads all of a tile's partials, unless a second launch
// shares them.
double cost_of(const std::vector<Layout> & layouts) {
    constexpr double STEP_TIME = 0.42, DECODING_TIME = 0.11, TOKEN_TIME = 0.015;
    constexpr double TIME_OF_OWN_MB = 27, LAUNCH_TIME = 0.39, TIME_OF_SHARED_MB = 0.59;
    constexpr double Q4_K_BYTES = 144;
    double most = 0, all_megabytes = 0;
    for (const Layout & l : layouts) {
        const double team = DECODING_TIME * l.step_bytes / Q4_K_BYTES + TOKEN_TIME * l.width;
        const double megabytes = double(l.partial_bytes()) / 1e6;
        const int n_partial = greater(ceil_div(l.n_step, l.block_steps) + (l.n_step % l.block_steps != 0),
                                      ceil_div(l.block_steps, l.n_step));
        const double tail = l.finishes ? TIME_OF_OWN_MB * n_partial * megabytes : 0;
        most = greater(most, l.block_steps * (STEP_TIME + l.n_team * team) + tail);
        all_megabytes += (l.n_tile + l.n_block()) * megabytes;
    }
    return most + (layouts[0].finishes ? 0 : LAUNCH_TIME + TIME_OF_SHARED_MB * all_megabytes);
}

} // namespace

std::vector<Layout> lay_out(const std::vector<Problem> & problems, Cut cut, const Card & card) {
    const Activations & a = problems[0].activations;
    Layout common{};
    static_cast<Cut &>(common) = cut;
    for (common.width = LEAST_WIDTH; common.width < a.n_token; common.width *= 2) {
    }
    if (cut.n_team > most_teams(common.width)) {
        return {};
    }
    common.n_step = ceil_div(a.n_column, STEP);
    ScratchCursor scratch;
    scratch.take(4 * common.width);
    const int operand_bytes = 2 * common.n_step * STEP * common.width;
    const int places[] = {int(scratch.take(operand_bytes)), int(scratch.take(operand_bytes))};
    for (const Problem & p : problems) {
        common.operands[is_interleaved(p.weights.type)] = places[is_interleaved(p.weights.type)];
    }
    common.partials = scratch.size();

    std::vector<Layout> layouts(problems.size(), common);
    for (size_t i = 0; i < problems.size(); ++i) {
        layouts[i].n_tile = ceil_div(problems[i].weights.n_row, cut.n_team * TEAM_ROWS >> problems[i].is_paired());
    }
    share_blocks(layouts, problems, lesser(card.n_processor, N_BATCH_TICKET));
    for (size_t i = 0; i < problems.size(); ++i) {
        if (i > 0) {
            layouts[i].first_ticket = layouts[i - 1].first_ticket + layouts[i - 1].n_block();
            layouts[i].partials = layouts[i - 1].scratch_end();
        }
        if (!add_stages(layouts[i], problems[i].weights, card)) {
            return {};
        }
    }
    return layouts;
}

std::vector<Layout> lay_out(const std::vector<Problem> & problems, const Card & card) {
    const Activations & a = problems[0].activations;
    require(a.prologue != Prologue::NORM || a.norm_length == a.n_column, "it has a grouped norm");
    require(has_form(a.n_column, a.n_token, card),
            "it needs Ampere or later, fewer tokens, or rows of 256 to 32768 in multiples of 64");
    for (const Problem & p : problems) {
        require(p.weights.format().is_quantized() && !p.is_grouped(), "there is no kernel for its type of weights");
    }
    std::vector<Layout> best;
    for (int n_team = 1; n_team <= most_teams(LEAST_WIDTH); ++n_team) {
        for (const bool finishes : {true, false}) {
            std::vector<Layout> layouts = lay_out(problems, {n_team, finishes}, card);
            if (!layouts.empty() && (best.empty() || cost_of(layouts) < cost_of(best))) {
                best = std::move(layouts);
            }
        }
    }
    require(!best.empty(), "the card has too little shared memory");
    return best;
}

} // namespace ssd::matmul::batch
