#include "ops/skinny/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::skinny {
namespace {

constexpr int LEAST_STEPS = 2; // of a block
constexpr int MOST_PARTS = 16; // of a band

} // namespace

Plan plan(const Activations & a, const Product & product, int n_assignment, const Card & card) {
    require(card.has_async_copies(), "the card is older than Ampere");
    require(a.n_column % 32 == 0 && a.n_column <= MAX_COLUMNS,
            "its rows are longer than 32768, or 32 does not divide their length");

    Plan p{};
    const int n_tile = n_assignment ? 1 : ceil_div(a.n_token, TILE_TOKENS);
    p.token_tiles = n_tile == 1 ? 1 : n_tile <= MOST_TILES / 2 ? MOST_TILES / 2 : MOST_TILES;
    p.n_group = n_assignment ? n_assignment : ceil_div(n_tile, p.token_tiles);
    p.n_output = n_assignment ? n_assignment : a.n_token;
    p.n_band = ceil_div(product.n_row, BAND_ROWS);
    p.n_step = ceil_div(a.n_column, STEP);

    const int units = weight_format(int(product.type))->staged_units;
    p.shared_bytes = ring_stages(units, p.token_tiles) * stage_bytes(units, p.token_tiles);
    require(p.shared_bytes <= card.shared_bytes, "the card has too little shared memory");
    p.link = Link::of_any_size(card);

    // One wave of blocks shares the steps evenly. Experts that fill several waves have a block for each band.
    const int resident = lesser(blocks_per_sm(p.token_tiles), int(card.shared_bytes / p.shared_bytes));
    const int wave = resident * card.n_processor;
    const int least_steps = lesser(greater(LEAST_STEPS, ceil_div(p.n_step, MOST_PARTS)), p.n_step);
    const bool is_cut = p.n_group <= wave && int64_t(p.n_band) * p.n_group < (n_assignment ? 2 : 8) * wave;
    p.block_steps = is_cut ? greater(ceil_div(p.n_band * p.n_step, wave / p.n_group), least_steps) : p.n_step;

    ScratchCursor scratch;
    p.token_scales = scratch.take(4 * a.n_token);
    p.activations = scratch.take(int64_t(2) * a.n_token * p.n_step * STEP);
    p.partial_sums = scratch.take(int64_t(4) * p.part_of(p.n_band, p.n_block()) * p.n_output * BAND_ROWS);
    p.scratch_bytes = scratch.size() + SCRATCH_ALIGNMENT;
    return p;
}

std::string describe(const Plan & p) {
    return format("%d blocks of %d tokens, each for %d of %d x %d steps", p.n_block() * p.n_group,
                  p.token_tiles * TILE_TOKENS, p.block_steps, p.n_band, p.n_step);
}

} // namespace ssd::skinny
