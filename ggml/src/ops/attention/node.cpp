#include "ops/attention/node.h"

#include "runtime/settings.h"

#include <cmath>

namespace ssd::attention {
namespace {

using namespace graph;

float real_parameter(const Tensor & node, Parameter which) {
    const float value = float_parameter(node, which);
    expect(std::isfinite(value), UNKNOWN_FORM);
    return value;
}

// `t` is [seq][head][token][channel].
ggml_ssd_heads heads_of(const Tensor & t, ggml_ssd_type type, size_t alignment) {
    const size_t bytes = type_size(type);
    expect(t.data && t.nb[0] == bytes && (uintptr_t(t.data) | t.nb[1] | t.nb[2] | t.nb[3]) % alignment == 0,
           UNKNOWN_FORM);
    return {t.data, int64_t(t.nb[2] / bytes), int64_t(t.nb[1] / bytes), int64_t(t.nb[3] / bytes), type};
}

ggml_ssd_heads cache_of(const Tensor & t) {
    if (!is_quantized(t)) {
        return heads_of(t, t.type == F16 ? GGML_SSD_F16 : GGML_SSD_BF16, 16);
    }
    expect(int(t.nb[0]) == weight_format(t.type)->block_bytes, UNKNOWN_FORM);
    Tensor in_pairs = t;
    in_pairs.nb[0] = 2;
    return heads_of(in_pairs, GGML_SSD_F16, 2);
}

ggml_ssd_mask mask_of(const Tensor & t, const ggml_ssd_attention_params & p) {
    expect(t.type == F16 && t.ne[0] == p.n_key && t.ne[1] >= p.n_query, UNKNOWN_FORM);
    const ggml_ssd_heads rows = heads_of(t, GGML_SSD_F16, 2);
    return {rows.data, rows.stride_token, rows.stride_head, rows.stride_seq, narrow(t.ne[2]), narrow(t.ne[3])};
}

} // namespace

std::string_view decode_setting() {
    static const auto read = read_choice("GGML_SSD_DECODE_ATTENTION", {"auto", "on", "off"});
    return read;
}

std::string_view prefill_setting() {
    static const auto read = read_choice("GGML_SSD_PREFILL_ATTENTION", {"auto", "on", "off"});
    return read;
}

bool has_known_dim(const Tensor & node) {
    const int64_t dim = node.src[K]->ne[0];
    return node.src[V]->ne[0] == dim && std::count(std::begin(HEAD_DIMS), std::end(HEAD_DIMS), dim);
}

bool has_latent_heads(const Tensor & node) {
    const Tensor &k = *node.src[K], &v = *node.src[V];
    const auto steps_alike = [&](int axis) { return k.ne[axis] == 1 || v.nb[axis] == k.nb[axis]; };
    return std::count(std::begin(LATENT_HEAD_DIMS), std::end(LATENT_HEAD_DIMS), k.ne[0]) && v.ne[0] == LATENT_DIM &&
           v.data == k.data && v.type == k.type && steps_alike(1) && steps_alike(2) && steps_alike(3);
}

bool is_quantized(const Tensor & cache) {
    return WeightType(cache.type) == WeightType::Q8_0 || WeightType(cache.type) == WeightType::Q4_0;
}

AttentionProblem problem_of(const Tensor & node) {
    const Tensor &q = *node.src[Q], &k = *node.src[K], &v = *node.src[V];
    ggml_ssd_attention_params p{};
    p.n_query = narrow(q.ne[1]);
    p.n_head = narrow(q.ne[2]);
    p.n_seq = narrow(q.ne[3]);
    p.n_kv_head = narrow(k.ne[2]);
    p.n_key = narrow(k.ne[1]);
    p.scale = real_parameter(node, SCALE);
    p.max_bias = real_parameter(node, MAX_BIAS);
    p.soft_cap = real_parameter(node, SOFT_CAP);

    const Tensor * kv_rows = node.src[KV_ROWS];
    expect(q.type == F32 && sizes_of(v) == Sizes{value_dim(int(k.ne[0])), k.ne[1], k.ne[2], k.ne[3]} &&
               k.ne[3] == (kv_rows ? 1 : p.n_seq) && is_dense(node, {v.ne[0], p.n_head, p.n_query, p.n_seq}),
           UNKNOWN_FORM);
    p.q = heads_of(q, GGML_SSD_F32, 4);
    p.k = cache_of(k);
    p.v = cache_of(v);
    p.out = {node.data, stride_of(node, 1), stride_of(node, 2), stride_of(node, 3), GGML_SSD_F32};
    if (kv_rows) {
        expect(is_dense(*kv_rows, {kv_rows->ne[0], p.n_seq, 1, 1}, I32), UNKNOWN_FORM);
        p.page_table = reinterpret_cast<const int32_t *>(kv_rows->data);
        p.page_size = 1;
        p.n_page = p.n_key;
        p.n_key = narrow(kv_rows->ne[0]);
        p.k.stride_seq = p.k.stride_token;
        p.v.stride_seq = p.v.stride_token;
    }
    if (node.src[MASK]) {
        p.mask = mask_of(*node.src[MASK], p);
    }
    if (const Tensor * sinks = node.src[SINKS]) {
        expect(is_dense(*sinks, {p.n_head, 1, 1, 1}), UNKNOWN_FORM);
        p.sinks = floats(*sinks);
    }
    AttentionProblem problem(p);
    problem.dim = int(k.ne[0]);
    return problem;
}

} // namespace ssd::attention
