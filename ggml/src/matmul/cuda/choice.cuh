// A router's choice of experts and their weights, in F32: see Choice. Each function is for a whole warp.

#pragma once

#include "arch/ptx/math.cuh"
#include "arch/reductions.cuh"
#include "matmul/plan.h"

namespace ssd::matmul {

using namespace cuda;

// The share of `own` in the softmax of `values`.
SSD_DEVICE float softmax(float own, const float * values, int count) {
    float most = -INFINITY, sum = 0;
    for (int i = lane(); i < count; i += WARP) {
        most = fmaxf(most, values[i]);
    }
    most = warp_max(most);
    for (int i = lane(); i < count; i += WARP) {
        sum += expf(values[i] - most);
    }
    return expf(own - most) / warp_sum(sum);
}

SSD_DEVICE float score_unless_softmax(const Choice & c, float logit) {
    return c.gating == Gating::SIGMOID ? 1 / (1 + expf(-logit)) : logit;
}

SSD_DEVICE float score_of(const Choice & c, float logit, const float * logits, int n_expert) {
    return c.gating == Gating::SOFTMAX ? softmax(logit, logits, n_expert) : score_unless_softmax(c, logit);
}

// NaN comes last, so the order is always whole.
SSD_DEVICE float key_of(float score, float bias) { return fmaxf(score + bias, -INFINITY); }

// For one of the `chosen` scores.
SSD_DEVICE float weight_of(const Choice & c, float score, const float * chosen, int n_used) {
    float sum = 1;
    if (c.has_softmax_of_chosen) {
        score = softmax(score, chosen, n_used);
    } else if (c.divides) {
        sum = 0;
        for (int i = lane(); i < n_used; i += WARP) {
            sum += chosen[i];
        }
        sum = warp_sum(sum);
    }
    return (c.divides ? score / fmaxf(sum + c.sum_offset, c.least_sum) : score) * c.scale;
}

// Gives lane i < count the i-th best expert, and the others 0. A lane has N adjacent experts, and each round takes the
// best of all that are left.
template <int N> SSD_DEVICE int best_experts(const Choice & c, const float * logits, int n_expert, int count) {
    float own[N], biases[N];
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const int expert = lesser(lane() * N + i, n_expert - 1);
        own[i] = logits[expert];
        biases[i] = c.choice_bias ? c.choice_bias[expert] : 0;
    }
    uint32_t keys[N]; // in the order of the floats. An expert that is taken or missing has 0.
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const uint32_t bits = __float_as_uint(key_of(score_unless_softmax(c, own[i]), biases[i]));
        keys[i] = lane() * N + i >= n_expert ? 0 : bits >> 31 ? ~bits : bits | 1u << 31;
    }
    int found = 0;
#pragma unroll 1
    for (int rank = 0; rank < count; ++rank) {
        uint32_t best = 0;
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            best = greater(best, keys[i]);
        }
        const int winner = __ffs(__ballot_sync(ALL_LANES, best == ptx::max_over_warp(best))) - 1;
        int place = 0;
        SSD_UNROLL
        for (int i = N - 1; i >= 0; --i) {
            place = keys[i] == best ? i : place;
        }
        const int expert = __shfl_sync(ALL_LANES, lane() * N + place, winner);
        found = lane() == rank ? expert : found;
        place = lane() == winner ? place : N;
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            keys[i] = i == place ? 0 : keys[i];
        }
    }
    return found;
}

SSD_DEVICE int best_experts(const Routing & r, int token, int count) {
    constexpr int MOST = matvec::LANE_EXPERTS;
    const float * const logits = r.logits + token * r.n_expert;
    return r.n_expert <= WARP              ? best_experts<1>(r.choice, logits, r.n_expert, count)
           : r.n_expert <= WARP * MOST / 2 ? best_experts<MOST / 2>(r.choice, logits, r.n_expert, count)
                                           : best_experts<MOST>(r.choice, logits, r.n_expert, count);
}

} // namespace ssd::matmul
