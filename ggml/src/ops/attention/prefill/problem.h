// The attention of a prompt, as the plan and the kernels see it. It has no lengths and no causal flag, and its pages,
// if it has a table, are ggml's kv_rows. Q and the output are F32, and the output is dense.

#pragma once

#include "ops/attention/problem.h"

namespace ssd::prefill_attention {

struct Problem : AttentionProblem {
    CacheTypes types;

    SSD_ANYWHERE WeightType type(bool is_v) const { return is_v ? types.v : types.k; }
    // The products are in F16. With BF16's own, Q and the weights would lose three bits that the host keeps.
    SSD_ANYWHERE bool needs_decoding(bool is_v) const { return type(is_v) != WeightType::F16; }
    int n_cache() const { return is_latent(dim) ? 1 : 2; } // K, and any V of its own
    SSD_ANYWHERE int cache_rows() const { return page_table ? n_page : n_key; }
};

} // namespace ssd::prefill_attention
