#include "rules/attention.h"

#include "common/settings.h"
#include "cuda/cuda.h"
#include "plan/attention_gain.h"

#include <cmath>
#include <cstdlib>
#include <cstring>

namespace ssd::rules {
namespace {

constexpr int MOST_QUERIES = 16;

enum Operand { Q, K, V, MASK, SINKS, KV_ROWS, OPERANDS };
// Sums are F32, which serves any request for them. The last is only a hint that the mask is sparse.
enum Parameter { SCALE, MAX_BIAS, SOFT_CAP, SUM_PRECISION, MOST_UNMASKED, PARAMETERS };

// The host then forks streams before attention, and joins them at the node that we would remove.
bool host_forks_streams() {
    static const char * const value = std::getenv("GGML_CUDA_GRAPH_OPT");
    static const bool forks = value && std::atoi(value) == 1;
    return forks;
}

float real_parameter(const Tensor & node, Parameter which) {
    float value;
    std::memcpy(&value, &node.op_params[which], sizeof value);
    expect(std::isfinite(value), UNKNOWN_FORM);
    return value;
}

// `t` is [seq][head][token][128].
ggml_ssd_heads heads_of(const Tensor & t, ggml_ssd_type type, size_t alignment) {
    const size_t bytes = type_size(type);
    expect(t.data && t.nb[0] == bytes && (uintptr_t(t.data) | t.nb[1] | t.nb[2] | t.nb[3]) % alignment == 0,
           UNKNOWN_FORM);
    return {t.data, int64_t(t.nb[2] / bytes), int64_t(t.nb[1] / bytes), int64_t(t.nb[3] / bytes), type};
}

ggml_ssd_mask mask_of(const Tensor & t, const ggml_ssd_attention_params & p) {
    expect(t.type == host::F16 && t.ne[0] == p.n_key && t.ne[1] >= p.n_query, UNKNOWN_FORM);
    const ggml_ssd_heads rows = heads_of(t, GGML_SSD_F16, 2);
    return {rows.data, rows.stride_token, rows.stride_head, rows.stride_seq, narrow(t.ne[2]), narrow(t.ne[3])};
}

AttentionProblem attention_problem(const Tensor & node) {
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
    expect(q.type == host::F32 && sizes_of(v) == sizes_of(k) && k.ne[3] == (kv_rows ? 1 : p.n_seq) &&
               is_dense(node, {ring::DIM, p.n_head, p.n_query, p.n_seq}),
           UNKNOWN_FORM);
    const ggml_ssd_type type = k.type == host::F16 ? GGML_SSD_F16 : GGML_SSD_BF16;
    p.q = heads_of(q, GGML_SSD_F32, 4);
    p.k = heads_of(k, type, 16);
    p.v = heads_of(v, type, 16);
    p.out = {node.data, stride_of(node, 1), stride_of(node, 2), stride_of(node, 3), GGML_SSD_F32};
    if (kv_rows) {
        expect(is_dense(*kv_rows, {kv_rows->ne[0], p.n_seq, 1, 1}, host::I32), UNKNOWN_FORM);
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
    return AttentionProblem(p);
}

} // namespace

bool is_decode_attention(const Nodes & nodes, const Tensor & node) {
    return node.op == nodes.words.flash_attn_ext && node.src[Q]->ne[1] <= MOST_QUERIES && nodes.does_work(node);
}

const char * attention_obstacle(const Tensor & node) {
    const Tensor &k = *node.src[K], &v = *node.src[V];
    if (settings().decode_attention == "off") {
        return "GGML_SSD_DECODE_ATTENTION is off";
    }
    if (k.ne[0] != ring::DIM || v.ne[0] != ring::DIM) {
        return "its head dim is not 128";
    }
    if (k.type != v.type || (k.type != host::F16 && k.type != host::BF16)) {
        return "its K and V are not both F16 or both BF16";
    }
    if (host_forks_streams()) {
        return "GGML_CUDA_GRAPH_OPT is on, and the host's streams would stay unjoined";
    }
    return has_none_beyond(node, OPERANDS, PARAMETERS) ? nullptr : UNKNOWN_FORM;
}

Take take_attention(const Nodes & nodes, int position, const Selection & selection, Target & target) {
    const Tensor & node = nodes[position];
    const AttentionProblem problem = attention_problem(node);
    for (const Tensor * source : node.src) {
        expect(!source || !nodes.range(node).overlaps(nodes.range(*source)), "its output overlaps an input");
    }
    const attention::Plan plan = attention::plan(problem, {}, target.facts());
    if (settings().decode_attention == "auto") {
        // Waypoints are tried on the device, so they are asked for last.
        const auto require_gain = [&](attention::Entry entry) {
            const char * reason = attention::why_no_gain(problem, plan, target.facts(), entry);
            expect(!reason, reason);
        };
        require_gain(attention::Entry::WAYPOINT);
        if (!selection.is_replayable() || !target.has_waypoints()) {
            require_gain(attention::Entry::CUT);
        }
    }
    target.require_scratch(plan.scratch_bytes);
    const Count count{"decode_attention", "split-kv", settings().log ? attention::describe(problem, plan) : ""};
    const auto run = [=](const Resources & r) { cuda::attend(problem, plan, r.scratch, r.ordinal, r.stream); };
    return {{count}, {position}, {{position, run, true}}};
}

} // namespace ssd::rules
