// A router's choice of experts and their weights, in F32: see Choice. Each function is for a whole warp.

#pragma once

#include "arch/activations.cuh"
#include "arch/ptx/copy.cuh"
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
#pragma unroll 1
        for (int i = lane(); i < n_used; i += WARP) {
            sum += chosen[i];
        }
        sum = warp_sum(sum);
    }
    return (c.divides ? score / fmaxf(sum + c.sum_offset, c.least_sum) : score) * c.scale;
}

// One of a token's experts, with its score.
struct Ranked {
    int id;
    float score;
};

// Gives lane i < count the i-th best expert, and the others 0, with its score if `scores`. A lane has N experts, and
// each round takes the best of all that are left. The token's logits begin at `first`. They are read past L1, as this
// launch may not have waited for the one that wrote them.
template <int N>
SSD_DEVICE Ranked best_experts(const Choice & c, const float * logits, int first, int n_expert, int count,
                               bool scores) {
    float own[N], biases[N];
    const int n_own = n_expert - lane();
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        own[i] = __ldcg(logits + unsigned(first + lesser(i * WARP + lane(), n_expert - 1)));
        biases[i] =
            __uint_as_float(ptx::load_word(c.choice_bias + lane() + i * WARP, c.choice_bias && i * WARP < n_own));
    }
    uint32_t keys[N]; // in the order of the floats. An expert that is taken or missing has 0.
    if (c.gating == Gating::SIGMOID) {
        SSD_UNROLL
        for (float & each : own) {
            each = sigmoid(each);
        }
    }
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const uint32_t bits = __float_as_uint(key_of(own[i], biases[i]));
        keys[i] = i * WARP >= n_own ? 0 : bits ^ (int(bits) >> 31 | 1u << 31);
    }
    int found = 0;
#pragma unroll 1
    for (int rank = 0; rank < count; ++rank) {
        uint32_t best = 0, lowest = 0; // the second has the bits of an expert inverted
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            best = greater(best, keys[i]);
        }
        const uint32_t most = ptx::max_over_warp(best);
        SSD_UNROLL
        for (int i = N - 1; i >= 0; --i) {
            lowest = keys[i] == best ? ~(i * WARP + lane()) : lowest;
        }
        const int expert = ~ptx::max_over_warp(best == most ? lowest : 0);
        found = lane() == rank ? expert : found;
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            keys[i] = expert - lane() == i * WARP ? 0 : keys[i];
        }
    }
    if (!scores) {
        return {found, 0};
    }
    const float logit = __ldcg(logits + first + found);
    if (c.gating != Gating::SOFTMAX) {
        return {found, c.gating == Gating::SIGMOID ? sigmoid(logit) : logit};
    }
    const float most = __shfl_sync(ALL_LANES, logit, 0);
    float sum = 0;
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        sum += i * WARP < n_own ? ptx::exp2((own[i] - most) * float(M_LOG2E)) : 0;
    }
    return {found, ptx::exp2((logit - most) * float(M_LOG2E)) * ptx::reciprocal(warp_sum(sum))};
}

SSD_DEVICE Ranked best_experts(const Routing & r, int token, int count, bool scores) {
    constexpr int MOST = matvec::LANE_EXPERTS;
    return r.n_expert <= WARP * MOST / 4
               ? best_experts<MOST / 4>(r.choice, r.logits, token * r.n_expert, r.n_expert, count, scores)
           : r.n_expert <= WARP * MOST / 2
               ? best_experts<MOST / 2>(r.choice, r.logits, token * r.n_expert, r.n_expert, count, scores)
               : best_experts<MOST>(r.choice, r.logits, token * r.n_expert, r.n_expert, count, scores);
}

} // namespace ssd::matmul
