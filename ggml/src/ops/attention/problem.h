// An attention, as the plans and the kernels see it.

#pragma once

#include "ggml-ssd.h"
#include "runtime/arithmetic.h"
#include "weights/types.h"

namespace ssd {

// In elements. In a paged cache `seq` is the page.
SSD_ANYWHERE int64_t offset_of(const ggml_ssd_heads & heads, int seq, int token, int head) {
    return seq * heads.stride_seq + token * heads.stride_token + head * heads.stride_head;
}

constexpr int HEAD_DIMS[] = {64, 128, 256};

// A *latent* head (MLA) has no V of its own: its values are the first channels of its keys.
constexpr int LATENT_DIM = 512, LATENT_HEAD_DIMS[] = {LATENT_DIM, LATENT_DIM + 64};
SSD_ANYWHERE constexpr bool is_latent(int dim) { return dim >= LATENT_DIM; }
SSD_ANYWHERE constexpr int value_dim(int dim) { return is_latent(dim) ? LATENT_DIM : dim; }

// A softmax state has 128 channels at most, so a wider head has one for each *part*.
SSD_ANYWHERE constexpr int part_channels(int dim) { return lesser(dim, 128); }
SSD_ANYWHERE constexpr int count_parts(int dim) { return (value_dim(dim) + 127) / 128; }

// The heads that share K and V are packed with the queries: row = query * group() + head within the group.
struct AttentionProblem : ggml_ssd_attention_params {
    int dim = 128;         // of a head of q and k
    ggml_ssd_heads gate{}; // F32, with rows aligned to 16 bytes. Each output is multiplied by its sigmoid.

    explicit AttentionProblem(const ggml_ssd_attention_params & params) : ggml_ssd_attention_params(params) {
        mask.n_head = mask.n_head ? mask.n_head : 1;
        mask.n_seq = mask.n_seq ? mask.n_seq : 1;
    }

    SSD_ANYWHERE int group() const { return n_head / n_kv_head; }
    SSD_ANYWHERE int packed_rows() const { return n_query * group(); }
    SSD_ANYWHERE int output_rows() const { return n_seq * n_query * n_head; }
};

// Where K or V is Q8_0 or Q4_0, the problem gives it as F16, with strides of two bytes.
struct CacheTypes {
    WeightType k, v;
};

} // namespace ssd
