// Decode attention's functions of ggml-ssd.h.

#include "ops/attention/decode/kernels.h"
#include "runtime/arguments.h"
#include "runtime/gpu.h"

#include <cmath>

using namespace ssd;
using namespace ssd::api;

namespace {

void check_heads(const char * name, const ggml_ssd_heads & heads) {
    reject_if(heads.type < GGML_SSD_F32 || heads.type > GGML_SSD_BF16, "%s: its type, %d, is not F32, F16 or BF16",
              name, heads.type);
    check_pointer(name, heads.data, type_size(heads.type), true);
}

void check_cache(const char * name, const ggml_ssd_heads & cache, const AttentionProblem & p) {
    reject_if(cache.type != p.k.type || (cache.type != GGML_SSD_F16 && cache.type != GGML_SSD_BF16),
              "%s: k and v must both be F16 or both BF16", name);
    check_pointer(name, cache.data, 16, p.n_key > 0 && (!p.page_table || p.n_page > 0));
    for (const int64_t stride : {cache.stride_head, cache.stride_token, cache.stride_seq}) {
        reject_if(stride < 0 || stride % 8, "%s: a stride is negative, or no multiple of 16 bytes", name);
    }
}

void check_index_arguments(const AttentionProblem & p) {
    check_pointer("lengths", p.lengths, 4, false);
    check_pointer("page_table", p.page_table, 4, false);
    if (p.page_table) {
        require_range("page_size", p.page_size, 1);
        require_range("n_page", p.n_page, 0, INT32_MAX);
    }
}

// They are in the CPU's memory.
void check_indices(const AttentionProblem & p, int seq) {
    const int length = p.lengths ? p.lengths[seq] : p.n_key;
    reject_if(length < 0 || length > p.n_key, "lengths: sequence %d has %d keys, and the cache has room for %d", seq,
              length, p.n_key);
    if (p.page_table) {
        const int32_t * const pages = p.page_table + seq * ceil_div<int64_t>(p.n_key, p.page_size);
        for (int64_t entry = 0; entry * p.page_size < length; ++entry) {
            reject_if(pages[entry] >= p.n_page, "page_table: sequence %d names %d, past the %d that k has", seq,
                      pages[entry], p.n_page);
        }
    }
}

void check_arguments(const AttentionProblem & p) {
    check_heads("q", p.q);
    check_heads("out", p.out);
    check_cache("k", p.k, p);
    check_cache("v", p.v, p);
    check_pointer("mask", p.mask.data, 2, false);
    require_range("mask.n_head", p.mask.n_head, 1);
    require_range("mask.n_seq", p.mask.n_seq, 1);
    check_pointer("sinks", p.sinks, 4, false);
    check_index_arguments(p);
    require_range("window", p.window, 0, INT32_MAX);
    reject_if(p.window > 0 && !p.causal, "window: it needs `causal`");
    const std::pair<const char *, float> numbers[] = {
        {"scale", p.scale}, {"soft_cap", p.soft_cap}, {"max_bias", p.max_bias}};
    for (const auto & [name, number] : numbers) {
        reject_if(!std::isfinite(number), "%s: it is not finite", name);
    }
}

} // namespace

ggml_ssd_status ggml_ssd_plan_attention(const ggml_ssd_attention_params * params,
                                        const ggml_ssd_attention_options * options, const ggml_ssd_device * device,
                                        ggml_ssd_attention_plan * plan) {
    return guarded([&] {
        const AttentionProblem problem(required("params", params));
        const attention::Plan p = attention::plan(problem, or_defaults(options), required("device", device));
        required("plan", plan) = {p.tile_rows, p.n_unit, p.n_split, p.longest_first, p.cost, p.scratch_bytes, {}};
        set_text(*plan, attention::describe(problem, p));
    });
}

ggml_ssd_status ggml_ssd_check_attention(const ggml_ssd_attention_params * params) {
    return guarded([&] {
        const AttentionProblem problem(required("params", params));
        check_index_arguments(problem);
        for (int seq = 0; seq < problem.n_seq; ++seq) {
            check_indices(problem, seq);
        }
    });
}

ggml_ssd_status ggml_ssd_attention_cuda(const ggml_ssd_attention_params * params,
                                        const ggml_ssd_attention_options * options, void * scratch,
                                        int64_t scratch_bytes, int ordinal, void * stream) {
    return guarded([&] {
        const AttentionProblem problem(required("params", params));
        const attention::Plan plan = attention::plan(problem, or_defaults(options), cuda::device_facts(ordinal));
        check_arguments(problem);
        check_scratch(scratch, scratch_bytes, plan.scratch_bytes);
        cuda::attend(problem, plan, scratch, ordinal, stream);
    });
}
