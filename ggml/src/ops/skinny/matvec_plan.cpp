#include "ops/skinny/matvec_plan.h"

#include "runtime/error.h"

namespace ssd::skinny {
namespace {

// A block takes half an SM's threads and shared memory, so that the next launch's can fetch its weights beside it.
constexpr int WANTED_THREADS = 480;
constexpr int STAGE_BYTES = 25 << 10, SEGMENTED_STAGE_BYTES = 37 << 10; // unless one pass needs more
constexpr int MOST_PART_BYTES = 24 << 10;
constexpr int SLACK_BYTES = 32; // a stage starts up to 15 bytes into a unit, and decoding may read a word too many
constexpr int BARRIER_BYTES = 16 * (MOST_MATVEC_STAGES + 1);

} // namespace

std::optional<MatvecPlan> plan_matvec(int n_column, const Product & product, int n_token, int n_output, int n_segment,
                                      const Card & card) {
    MatvecPlan p{};
    p.n_output = n_output;
    p.n_segment = n_segment;
    p.row_threads = round_up(n_column / THREAD_COLUMNS, TEAM_LANES);
    if (!card.has_async_copies() || n_column % THREAD_COLUMNS != 0 || n_segment > 32 ||
        int64_t(n_segment) * p.row_threads > 32 * (MOST_MATVEC_WARPS - 1)) {
        return std::nullopt;
    }
    const int width = n_segment * p.row_threads, row_bytes = int(product.row_bytes);
    p.n_abreast = greater(1, WANTED_THREADS / width);
    p.n_warp = ceil_div(p.n_abreast * width, 32);
    p.part_pitch = 4 * (ceil_div(p.row_teams(), 4) | 1);

    const int most_rows = lesser(MOST_PART_BYTES / 4 / p.part_pitch, 32 * p.n_warp);
    const int wave = greater(1, (n_token > 1 ? 2 : 1) * card.n_processor / n_output);
    p.n_block = lesser(round_up(ceil_div(product.n_row, most_rows), wave), ceil_div(product.n_row, PASS_ROWS));
    const int block_rows = ceil_div(product.n_row, p.n_block), pass_rows = PASS_ROWS * p.n_abreast;
    const int wanted_bytes = n_segment > 1 ? SEGMENTED_STAGE_BYTES : STAGE_BYTES;
    p.stage_rows = pass_rows * greater(1, wanted_bytes / (pass_rows * n_segment * row_bytes));
    p.segment_bytes = round_up(p.stage_rows * row_bytes + SLACK_BYTES, 16);

    const int stage_bytes = n_segment * p.segment_bytes, part_bytes = 4 * block_rows * p.part_pitch;
    const int slice_bytes = n_segment * n_column / THREAD_COLUMNS * SLICE_BYTES;
    const int token_bytes = slice_bytes + round_up(4 * ceil_div(n_column, NORM_SEGMENT), 16);
    const int room = (int(card.shared_bytes / 2) - 1024 - part_bytes - BARRIER_BYTES) / 16 * 16;
    p.n_stage = lesser(greater(2, room / stage_bytes), lesser(ceil_div(block_rows, p.stage_rows), MOST_MATVEC_STAGES));

    const int ring_bytes = p.n_stage * stage_bytes;
    p.parts = greater(greater(ring_bytes, token_bytes), lesser(ring_bytes + token_bytes, room));
    p.slices = p.parts - token_bytes;
    p.squares = p.slices + slice_bytes;
    p.n_early = lesser(p.slices / stage_bytes, p.n_stage);
    p.barriers = p.parts + part_bytes;
    p.shared_bytes = p.barriers + BARRIER_BYTES;
    p.has_tma = card.has_tma();
    p.link = Link::for_blocks(card, n_token, int64_t(p.n_block) * n_output);
    return p.shared_bytes <= card.shared_bytes ? std::optional(p) : std::nullopt;
}

std::string describe(const MatvecPlan & p) {
    return format("%d blocks of %d warps, with %d stages of %d rows", p.n_block * p.n_output, p.n_warp + 1, p.n_stage,
                  p.stage_rows);
}

} // namespace ssd::skinny
