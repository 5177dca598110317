// What prefill attention's kernels are given.

#pragma once

#include "ops/attention/decode/cuda/softmax.cuh"
#include "ops/attention/prefill/plan.h"
#include "runtime/scratch.h"

namespace ssd::prefill_attention {

using namespace ssd::cuda;

struct Job : Problem {
    Plan plan;
    char * kept;
    int first_kv_head = 0; // of the slab

    Job(const Problem & problem, const Plan & plan, void * kept)
        : Problem(problem), plan(plan), kept(align_scratch(kept)) {}

    SSD_ANYWHERE bool is_expanded(bool is_v) const { return plan.expands && needs_decoding(is_v); }
    SSD_ANYWHERE int slab_query_heads() const { return plan.slab_heads * group(); }

    SSD_DEVICE MaskTile * mask_tiles(int seq, int row_tile) const {
        return reinterpret_cast<MaskTile *>(kept + plan.mask_tiles) +
               (seq * plan.n_row_tile + row_tile) * plan.n_key_tile;
    }
    SSD_DEVICE int * rows(int seq, int key_tile) const {
        return reinterpret_cast<int *>(kept + plan.rows) + (seq * plan.n_key_tile + key_tile) * tile_keys(dim);
    }
    SSD_DEVICE int * runs(int seq) const { return reinterpret_cast<int *>(kept + plan.runs) + seq * plan.n_key_tile; }

    SSD_DEVICE const uint16_t * mask_row(int mask_seq, int query) const {
        return static_cast<const uint16_t *>(mask.data) + mask_seq * mask.stride_seq + query * mask.stride_query;
    }
};

// Eight BF16 values as F16.
SSD_DEVICE uint4 to_f16(uint4 values) {
    const auto pair = [](uint32_t word) {
        return round_pair<GGML_SSD_F16>(widen(uint16_t(word), GGML_SSD_BF16),
                                        widen(uint16_t(word >> 16), GGML_SSD_BF16));
    };
    return {pair(values.x), pair(values.y), pair(values.z), pair(values.w)};
}

// Writes the slab's K or V to `to`.
void expand(const Job & job, bool is_v, char * to, void * stream);

} // namespace ssd::prefill_attention
