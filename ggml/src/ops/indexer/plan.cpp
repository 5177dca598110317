#include "ops/indexer/plan.h"

#include "runtime/checks.h"
#include "runtime/scratch.h"

namespace ssd::indexer {
namespace {

constexpr int TASK_PAGES = TILE_ROWS / ring::SLOT_ROWS; // a task's Q takes the ring as long as this many pages

Instruction instruction_for(int type, const Card & card) {
    if (type == GGML_SSD_F16) {
        return Instruction::MMA_F16;
    }
    reject_if(type != GGML_SSD_E4M3, "type: %d is neither GGML_SSD_E4M3 nor GGML_SSD_F16", type);
    require(card.has_fp8(), "E4M3 keys need an Ada card or a later one");
    return Instruction::MMA_E4M3;
}

int best_run(int64_t n_tile, int n_page, int n_processor) {
    const auto cost = [&](int run) {
        return ceil_div(n_tile * ceil_div(n_page, run), n_processor) * (lesser(run, n_page) + TASK_PAGES);
    };
    int best = SHORTEST_RUN;
    for (int run = best + 1; run <= LONGEST_RUN; ++run) {
        best = cost(run) < cost(best) ? run : best;
    }
    return best;
}

// The lengths are on the device, so the run is chosen as if the sequences were alike.
Plan plan_tasks(int type, int n_seq, int64_t n_row, int n_page, int run_pages, const Card & card) {
    Plan plan{};
    plan.instruction = instruction_for(type, card);
    plan.ring = ring::plan("the indexer", plan.instruction == Instruction::MMA_F16 ? 2 : 1, ring::MANY_SLOTS, card);
    const int64_t most_tiles = n_row / TILE_ROWS + n_seq;
    require(n_row <= LARGEST_SIZE && most_tiles * ceil_div(n_page, SHORTEST_RUN) <= LARGEST_SIZE, "it is too large");
    const int64_t n_tile = lesser(n_seq * ceil_div(ceil_div(n_row, n_seq), TILE_ROWS), most_tiles);
    plan.run_pages = run_pages ? run_pages : best_run(n_tile, n_page, card.n_processor);
    plan.n_block =
        int(lesser<int64_t>(greater<int64_t>(n_tile * ceil_div(n_page, plan.run_pages), 1), card.n_processor));
    return plan;
}

ScratchCursor after_sequences(int n_seq) {
    ScratchCursor cursor;
    cursor.take((n_seq + 1) * int64_t(sizeof(Sequence)));
    return cursor;
}

} // namespace

Plan plan(const IndexProblem & p, int run_pages, const Card & card) {
    require_range("n_seq", p.n_seq, 1);
    require_range("n_token", p.n_token, 0);
    require_range("max_keys", p.max_keys, 0);
    reject_if(p.n_head != 1 && p.n_head != 2 && p.n_head != 4, "n_head: %d is not 1, 2 or 4", p.n_head);
    if (run_pages) {
        require_range("run_pages", run_pages, SHORTEST_RUN, LONGEST_RUN);
    }
    Plan plan = plan_tasks(p.type, p.n_seq, int64_t(p.n_token) * p.n_head, p.max_pages(), run_pages, card);
    ScratchCursor cursor = after_sequences(p.n_seq);
    plan.scores = cursor.take(p.scores ? 0 : int64_t(p.n_row()) * p.max_pages() * 4);
    plan.scratch_bytes = cursor.size() + SCRATCH_ALIGNMENT;
    return plan;
}

Plan plan(const MaskedScores & p, const Card & card) {
    const int64_t n_row = int64_t(p.n_token) * p.n_head;
    Plan plan = plan_tasks(GGML_SSD_F16, 1, n_row, p.n_page, 0, card);
    ScratchCursor cursor = after_sequences(1);
    plan.rounded_q = cursor.take(n_row * ring::DIM * 2);
    plan.q_units = cursor.take(n_row * 4);
    plan.mask_kinds = cursor.take(int64_t(p.n_token) * p.n_page);
    plan.scores = cursor.take(p.is_staged ? n_row * p.n_page * 4 : 0);
    plan.scratch_bytes = cursor.size() + SCRATCH_ALIGNMENT;
    return plan;
}

std::string describe(int n_row, int n_page, const Plan & plan) {
    return format("mma: %d rows, %d pages: %s, runs of %d pages, %d blocks, %d slots", n_row, n_page,
                  plan.instruction == Instruction::MMA_F16 ? "m16n8k16 on F16" : "m16n8k32 on E4M3", plan.run_pages,
                  plan.n_block, plan.ring.n_slot);
}

} // namespace ssd::indexer
