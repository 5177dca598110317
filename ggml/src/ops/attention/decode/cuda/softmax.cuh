// Online softmax. Warps and blocks each attend to some keys, and their softmax states for an output row are merged.

#pragma once

#include "arch/activations.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/rows.cuh"
#include "ops/attention/decode/plan.h"

namespace ssd::cuda::attention {

using namespace ssd::attention;

constexpr float LOG2_E = float(M_LOG2E); // logits are kept in log2
constexpr uint16_t HIDDEN = 0xfc00;      // -inf in F16
constexpr float WEIGHT_RANGE = 0x1p15f;  // keeps small weights from vanishing in F16

// From a dot product to a logit, or to the argument of capped().
SSD_DEVICE float logit_scale(const AttentionProblem & p) {
    return p.soft_cap != 0 ? p.scale / p.soft_cap : p.scale * LOG2_E;
}
SSD_DEVICE float capped(const AttentionProblem & p, float x) { return tanhf(x) * (p.soft_cap * LOG2_E); }

SSD_DEVICE float alibi_slope(const AttentionProblem & p, int head) {
    if (p.max_bias <= 0) {
        return 1;
    }
    const int n_first = 1 << (31 - __clz(p.n_head));
    return exp2f(-p.max_bias / n_first * (head < n_first ? head + 1.0f : head - n_first + 0.5f));
}

// What to subtract from logits up to `top`. With no key at all, that must not be -inf.
SSD_DEVICE float origin_of(float top) { return top == -INFINITY ? 0 : top; }

// As a logit. It is rounded here: fused into the subtraction of the top, a huge sink would leave a huge residue.
SSD_DEVICE float sink_of(const AttentionProblem & p, int head) {
    return p.sinks ? __fmul_rn(p.sinks[head], LOG2_E) : -INFINITY;
}

// A lane's four channels of one part of an output row, and what they need besides the keys.
struct Output {
    int64_t start;
    bool exists; // a head of 64 leaves half a warp idle
    float sink;
    Quad gate{};

    SSD_DEVICE Output(const AttentionProblem & p, int seq, int query, int head, int part) : sink(sink_of(p, head)) {
        const int channel = part * ring::DIM + 4 * lane();
        start = offset_of(p.out, seq, query, head) + channel;
        exists = channel < p.dim;
        if (p.gate.data && exists) {
            const float * const row = static_cast<const float *>(p.gate.data) + offset_of(p.gate, seq, query, head);
            const float4 read = __ldcg(reinterpret_cast<const float4 *>(row + channel));
            gate = {{read.x, read.y, read.z, read.w}};
        }
    }
};

// A warp holds one, with four values of the sum in each lane.
struct SoftmaxState {
    static constexpr int TOP = ring::DIM, TOTAL = TOP + 1; // where they lie in memory, after the sum

    Quad sum{};
    float top = -INFINITY; // the logit whose weight is 1: the largest, or a little less
    float total = 0;

    SSD_DEVICE static SoftmaxState at(const float * from) {
        return {Quad::at(from + 4 * lane()), from[TOP], from[TOTAL]};
    }

    SSD_DEVICE void store(float * to) const {
        sum.store(to + 4 * lane());
        if (lane() == 0) {
            to[TOP] = top;
            to[TOTAL] = total;
        }
    }

    template <int N> SSD_DEVICE void merge(const SoftmaxState (&others)[N]) {
        const float own_top = top;
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            top = fmaxf(top, others[i].top);
        }
        const float kept = ptx::exp2(own_top - origin_of(top));
        sum = {{sum[0] * kept, sum[1] * kept, sum[2] * kept, sum[3] * kept}};
        total *= kept;
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            const float weight = ptx::exp2(others[i].top - origin_of(top));
            SSD_UNROLL
            for (int j = 0; j < 4; ++j) {
                sum.v[j] = fmaf(others[i].sum[j], weight, sum[j]);
            }
            total = fmaf(others[i].total, weight, total);
        }
    }

    // Up to N of the `count` that lie `apart` states from each other, all loaded at once.
    template <int N> SSD_DEVICE void merge(const float * from, int count, int apart = 1) {
        SoftmaxState others[N];
        SSD_UNROLL
        for (int i = 0; i < N; ++i) {
            if (i < count) {
                others[i] = at(from + i * apart * SOFTMAX_FLOATS);
            }
        }
        merge(others);
    }

    // For the state of all keys. Adds the sink, and returns the factor that makes the sum the output.
    SSD_DEVICE float close(float sink) {
        const SoftmaxState of_sink[] = {{{}, sink, 1}};
        merge(of_sink);
        return total == 0 ? 0 : 1 / total;
    }

    SSD_DEVICE Quad result(const AttentionProblem & p, const Output & output) {
        const float inverse = close(output.sink);
        return make_quad([&](int j) { return sum[j] * inverse * (p.gate.data ? sigmoid(output.gate[j]) : 1); });
    }

    SSD_DEVICE void finish(const AttentionProblem & p, const Output & output) {
        const Quad values = result(p, output);
        if (p.out.type == GGML_SSD_F32) { // with no branch, so that a rehearsal gets here
            SSD_UNROLL
            for (int j = 0; j < 4; ++j) {
                ptx::store_word(static_cast<float *>(p.out.data) + output.start + j, __float_as_uint(values[j]),
                                output.exists);
            }
            return;
        }
        SSD_UNROLL
        for (int j = 0; output.exists && j < 4; ++j) {
            store_value({p.out.data, 0, 0, p.out.type}, output.start + j, values[j]);
        }
    }
};

} // namespace ssd::cuda::attention
