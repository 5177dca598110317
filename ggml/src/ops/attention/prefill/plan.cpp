#include "ops/attention/prefill/plan.h"

#include "ops/attention/decode/plan.h"
#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::prefill_attention {
namespace {

constexpr int64_t MOST_SCRATCH_BYTES = 176 << 20, MOST_EXPANDED_BYTES = 136 << 20;
constexpr int MOST_SPLITS = 64, MOST_SEQS = 65535, MOST_COUNT = 1 << 28;

// Times are in units of what a block needs for a tile of keys. They are fitted to an H200's.
constexpr double BLOCK_TIME = 5, MERGE_TIME = 2;
constexpr double SM_BYTES = 38e3;        // of memory traffic in that time
constexpr int LEAST_EXPANDING_TILES = 8; // of rows

int64_t state_bytes(const Problem & p, const Plan & plan, int n_split) {
    const int64_t n_row = int64_t(p.n_seq) * p.packed_rows() * plan.slab_heads;
    return n_split > 1 ? n_row * count_parts(p.dim) * n_split * attention::SOFTMAX_FLOATS * 4 : 0;
}

int best_split(const Problem & p, const Plan & plan, const Card & card, int64_t most_bytes) {
    const auto time_of = [&](int n_split) {
        const int64_t n_block = int64_t(p.n_seq) * plan.slab_heads * plan.n_row_tile * n_split;
        const double merging = MERGE_TIME + 2 * state_bytes(p, plan, n_split) / (SM_BYTES * card.n_processor);
        return ceil_div(n_block, card.n_processor) * (ceil_div(plan.n_key_tile, n_split) + BLOCK_TIME) +
               (n_split > 1 ? merging : 0);
    };
    int best = 1;
    for (int n = 2; n <= lesser(plan.n_key_tile, MOST_SPLITS) && state_bytes(p, plan, n) <= most_bytes; ++n) {
        best = time_of(n) < time_of(best) ? n : best;
    }
    return best;
}

// Of K or V, for one KV head.
int64_t expanded_bytes(const Problem & p, const Plan & plan) {
    return int64_t(2) * p.n_seq * plan.n_key_tile * tile_keys(p.dim) * p.dim;
}

void choose_slabs(const Problem & p, Plan & plan) {
    const int64_t n_fitting = MOST_EXPANDED_BYTES / (p.n_cache() * expanded_bytes(p, plan));
    plan.expands = (p.needs_decoding(false) || p.needs_decoding(true)) && plan.n_row_tile >= LEAST_EXPANDING_TILES &&
                   n_fitting > 0;
    for (plan.slab_heads = p.n_kv_head;
         plan.expands && (plan.slab_heads > n_fitting || p.n_kv_head % plan.slab_heads);) {
        --plan.slab_heads;
    }
}

bool has_aligned_rows(const ggml_ssd_heads & heads, int bytes) {
    return is_aligned(heads.data, bytes) &&
           (heads.stride_head | heads.stride_token | heads.stride_seq) * type_size(heads.type) % bytes == 0;
}

} // namespace

Plan plan(const Problem & p, const Card & card, const attention::Preparation * preparation, int n_split) {
    require(card.has_wgmma(), "prefill attention needs a Hopper card");
    require(p.mask.n_head == 1, "its heads have different masks");
    require(p.n_key > 0 && p.cache_rows() > 0 && p.n_head % p.n_kv_head == 0, "its sizes do not fit together");
    require(p.n_seq <= MOST_SEQS && p.n_key <= MOST_COUNT && double(p.n_seq) * p.n_query * p.n_head <= MOST_COUNT,
            "it is too large");
    require(has_aligned_rows(p.q, 16) && has_aligned_rows(p.out, 16) && has_aligned_rows(p.k, 4) &&
                has_aligned_rows(p.v, 4),
            "its rows are not aligned");
    require(!p.mask.data ||
                (is_aligned(p.mask.data, 4) && (p.n_key | p.mask.stride_query | p.mask.stride_seq) % 2 == 0),
            "its mask has an odd number of keys, or is not aligned");

    Plan plan{};
    plan.n_row_tile = ceil_div(p.packed_rows(), tile_rows(p.dim));
    plan.n_key_tile = ceil_div(p.n_key, tile_keys(p.dim));
    choose_slabs(p, plan);

    ScratchCursor scratch;
    plan.prepared_q = scratch.take(attention::room_for_q(p, preparation));
    require(scratch.size() <= MOST_SCRATCH_BYTES, "its queries would need too much scratch");
    for (int is_v = 0; is_v < p.n_cache(); ++is_v) {
        plan.expanded[is_v] =
            scratch.take(plan.expands && p.needs_decoding(is_v) ? plan.slab_heads * expanded_bytes(p, plan) : 0);
    }
    plan.n_split = n_split ? n_split : best_split(p, plan, card, MOST_SCRATCH_BYTES - scratch.size());
    plan.states = scratch.take(state_bytes(p, plan, plan.n_split));
    plan.scratch_bytes = scratch.size() + SCRATCH_ALIGNMENT;

    ScratchCursor kept;
    const int64_t n_tile = int64_t(p.n_seq) * plan.n_key_tile;
    plan.mask_tiles = kept.take(n_tile * plan.n_row_tile);
    plan.rows = kept.take(4 * n_tile * tile_keys(p.dim));
    plan.runs = kept.take(4 * n_tile);
    plan.kept_bytes = kept.size() + SCRATCH_ALIGNMENT;
    require(plan.kept_bytes <= MOST_KEPT_BYTES, "it is too large");
    return plan;
}

std::string describe(const Problem & p, const Plan & plan) {
    return format("wgmma: %d x %d queries, %d/%d %sheads of %d, %d keys in %s and %s: %d x %d tiles, split %d", p.n_seq,
                  p.n_query, p.n_head, p.n_kv_head, is_latent(p.dim) ? "latent " : "", p.dim, p.n_key,
                  weight_format(int(p.types.k))->name, weight_format(int(p.types.v))->name, plan.n_row_tile,
                  plan.n_key_tile, plan.n_split) +
           (plan.expands ? format("; expanded %d KV heads at a time", plan.slab_heads) : "");
}

} // namespace ssd::prefill_attention
