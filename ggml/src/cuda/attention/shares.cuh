// Softmax in parts. Warps and blocks each attend to some keys, and their shares of an output row are merged.

#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/rows.cuh"
#include "plan/attention.h"

namespace ssd::cuda::attention {

using namespace ssd::attention;

constexpr float LOG2_E = float(M_LOG2E); // logits are kept in octaves

// What to subtract from logits up to `top`. With no key at all, that must not be -inf.
SSD_DEVICE float origin_of(float top) { return top == -INFINITY ? 0 : top; }

// A warp holds one, with four values of the sum in each lane.
struct Share {
    static constexpr int TOP = ring::DIM, TOTAL = TOP + 1; // where they lie in memory, after the sum

    Quad sum{};
    float top = -INFINITY; // the largest logit, whose weight is 1
    float total = 0;

    SSD_DEVICE static Share at(const float * from) { return {Quad::at(from + 4 * lane()), from[TOP], from[TOTAL]}; }

    SSD_DEVICE void store(float * to) const {
        sum.store(to + 4 * lane());
        if (lane() == 0) {
            to[TOP] = top;
            to[TOTAL] = total;
        }
    }

    SSD_DEVICE void absorb(const Share & other) {
        const float higher = fmaxf(top, other.top);
        const float own = ptx::exp2(top - origin_of(higher)), others = ptx::exp2(other.top - origin_of(higher));
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            sum.v[j] = fmaf(sum[j], own, other.sum[j] * others);
        }
        total = fmaf(total, own, other.total * others);
        top = higher;
    }

    // For the share of all keys. Adds the sink and writes the output.
    SSD_DEVICE void finish(const AttentionProblem & p, int seq, int query, int head) {
        if (p.sinks) {
            absorb({{}, p.sinks[head] * LOG2_E, 1});
        }
        const float inverse = total == 0 ? 0 : 1 / total;
        const int64_t start = offset_of(p.out, seq, query, head) + 4 * lane();
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            store_value({p.out.data, 0, 0, p.out.type}, start + j, sum[j] * inverse);
        }
    }
};

} // namespace ssd::cuda::attention
