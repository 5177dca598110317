// The attention of a prompt, as the plan and the kernels see it. It has no lengths and no causal flag, and its pages,
// if it has a table, are ggml's kv_rows. Q and the output are F32, and the output is dense.

#pragma once

#include "ops/attention/problem.h"

namespace ssd::prefill_attention {

struct Problem : AttentionProblem {
    int dim;
    CacheTypes types;

    SSD_ANYWHERE WeightType type(bool is_v) const { return is_v ? types.v : types.k; }
    SSD_ANYWHERE bool is_quantized(bool is_v) const {
        return type(is_v) == WeightType::Q8_0 || type(is_v) == WeightType::Q4_0;
    }
    SSD_ANYWHERE int cache_rows() const { return page_table ? n_page : n_key; }
};

} // namespace ssd::prefill_attention
