#include "ops/attention/decode/gain.h"

namespace ssd::attention {
namespace {

// Times are in microseconds on an H100, from `ggml-ssd bench --attention`. The lines give up small gains, so that they
// predict one for no shape that lost.
constexpr double MARGIN = 1.5; // for the error of the lines

struct Line {
    double fixed, per_megabyte;

    double at(double megabytes) const { return fixed + per_megabyte * megabytes; }
};

// By llama-bench on an H200, with Q8_0 and Q4_0. Its megabytes are those of the same cache in F16.
constexpr Line QUANTIZED_SAVING{-5, 0.5};

// Estimates: one of the host's small launches with its gap, and a preparation in the attending launch or before it.
constexpr double HOST_LAUNCH = 2, INLINE_PREPARATION = 0.75, SEPARATE_PREPARATION = 2;

constexpr int HOST_PACKED_HEADS = 8, HOST_VECTOR_GROUP = 4, HOST_VECTOR_KEYS = 8192;

Line host_line(const AttentionProblem & p) {
    const bool is_lone = p.n_query == 1 && !p.page_table;
    const bool is_short = p.n_key < HOST_VECTOR_KEYS && p.dim <= ring::DIM;
    if (is_lone && (p.group() == 1 || (p.n_seq == 1 && (p.group() <= HOST_VECTOR_GROUP || is_short)))) {
        return {4, p.group() >= HOST_VECTOR_GROUP ? 0.47 : 0.32}; // its vector kernel reads the cache for each head
    }
    if (p.group() == 1) {
        return {12, 0.9}; // with no heads to pack, its tiles are mostly empty
    }
    if (p.group() <= HOST_PACKED_HEADS) {
        return {9, 0.32};
    }
    return p.n_seq > 1 ? Line{8, 0.36} : Line{9.5, p.n_query == 1 ? 0.385 : 0.45};
}

Line own_line(const Plan & plan) {
    return plan.operand_rows == 16   ? Line{6.5, 0.33}
           : plan.operand_rows == 32 ? Line{7, 0.35}
           : plan.operand_rows == 64 ? Line{8, 0.38 * plan.n_tile}
                                     : Line{12, 0.7 * plan.n_tile};
}

} // namespace

double estimate_saving(const AttentionProblem & p, bool is_plain, const Plan & plan) {
    const double megabytes = double(p.n_seq) * p.n_key * p.n_kv_head * p.dim * 4 / 1e6;
    const double saved =
        is_plain ? host_line(p).at(megabytes) - own_line(plan).at(megabytes) : QUANTIZED_SAVING.at(megabytes);
    return saved - MARGIN;
}

double estimate_layer_saving(const AttentionProblem & p, const Plan & plan, int n_host_launch) {
    return estimate_saving(p, true, plan) + HOST_LAUNCH * n_host_launch -
           (plan.prepares_inline ? INLINE_PREPARATION : SEPARATE_PREPARATION);
}

} // namespace ssd::attention
