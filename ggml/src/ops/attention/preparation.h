// A *preparation* is what lies between a layer's products and its attention. For each token and head:
//
//     q = rope(norm(q))        K[its row] = rope(norm(k))        V[its row] = v
//
// The norm is an RMS norm with a weight. It and RoPE are each optional. The caches are F16.

#pragma once

#include "ops/attention/problem.h"

namespace ssd::attention {

// It turns each pair of a head's first channels by the token's position times the pair's frequency.
struct Rope {
    static constexpr int MOST_PAIRS = 128, AXES = 4;

    int n_pair;                // 0 for none; a multiple of 4
    bool is_interleaved;       // pair i is the channels 2i and 2i + 1, or else i and n_pair + i
    float magnitude;           // multiplies both
    const int32_t * positions; // [axis][token]
    const float * divisors;    // of each pair's frequency, or NULL
    float turns[MOST_PAIRS];   // for each step of the position
    uint8_t axes[MOST_PAIRS];  // whose position that is

    SSD_ANYWHERE int first_of(int pair) const { return is_interleaved ? 2 * pair : pair; }
    SSD_ANYWHERE int second_of(int pair) const { return is_interleaved ? 2 * pair + 1 : n_pair + pair; }
};

// The q, k or v of the new tokens, in F32. Strides count elements, and rows are aligned to 16 bytes.
struct Source {
    const float * data;
    int64_t stride_head, stride_token;
    const float * norm; // its weights, or NULL
    float epsilon;
    bool rotates;

    SSD_ANYWHERE bool changes() const { return norm || rotates; }
    SSD_ANYWHERE const float * at(int token, int head) const {
        return data + token * stride_token + head * stride_head;
    }

    ggml_ssd_heads as_heads(int n_query) const {
        return {const_cast<float *>(data), stride_head, stride_token, n_query * stride_token, GGML_SSD_F32};
    }
};

// A cache, in whose rows the heads lie side by side. A token whose row is out of range is not stored.
struct Store {
    uint16_t * data;
    int64_t stride_row, n_row;
    const int64_t * rows; // [token]

    // Or NULL.
    SSD_ANYWHERE uint16_t * head_at(int64_t row, int kv_head, int dim) const {
        return uint64_t(row) < uint64_t(n_row) ? data + row * stride_row + kv_head * dim : nullptr;
    }
};

// The tokens are the queries of each sequence in turn. The norms' weights and RoPE's divisors are constant.
struct Preparation {
    Source sources[3];
    Store stores[2]; // K and V
    Rope rope;
    // No launch that may still run writes the caches, their rows' numbers, the positions, the mask or kv_rows.
    bool is_settled;

    SSD_ANYWHERE const Source & q() const { return sources[0]; }
    SSD_ANYWHERE const Source & k() const { return sources[1]; }
    SSD_ANYWHERE const Source & v() const { return sources[2]; }
    SSD_ANYWHERE bool has_norm() const { return q().norm || k().norm; }
};

// The bytes of scratch for a q that is prepared by a launch of its own. The host may put the output where its nodes
// would have had it.
inline int64_t room_for_q(const AttentionProblem & p, const Preparation * preparation) {
    return preparation && preparation->q().changes() ? int64_t(4) * p.output_rows() * p.dim : 0;
}

} // namespace ssd::attention
