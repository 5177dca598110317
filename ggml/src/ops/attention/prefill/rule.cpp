// The rule for one FLASH_ATTN_EXT node of a prompt.

#include "graph/rule.h"
#include "graph/tuned.h"
#include "ops/attention/node.h"
#include "ops/attention/prefill/kernels.h"
#include "ops/attention/proofs.h"
#include "runtime/settings.h"

namespace ssd::prefill_attention {
namespace {

using namespace graph;
using namespace attention;

constexpr int DIMS[] = {64, 128, 256};
constexpr WeightType TYPES[] = {WeightType::F16, WeightType::BF16, WeightType::Q8_0, WeightType::Q4_0};
constexpr double LEAST_OPERATIONS = 8e9; // ours takes 16 microseconds at the least, and classifying 10

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_PREFILL_ATTENTION", {"auto", "on", "off"});
    return read;
}

template <class T, size_t N> bool is_among(const T (&all)[N], T value) {
    return std::find(all, all + N, value) != all + N;
}

const char * obstacle(const Tensor & node) {
    const Tensor &k = *node.src[K], &v = *node.src[V];
    if (k.ne[0] != v.ne[0] || !is_among(DIMS, narrow(k.ne[0]))) {
        return "its head dim is not 64, 128 or 256";
    }
    if (!is_among(TYPES, WeightType(k.type)) || !is_among(TYPES, WeightType(v.type))) {
        return "its K or V is not F16, BF16, Q8_0 or Q4_0";
    }
    return has_none_beyond(node, OPERANDS, PARAMETERS) ? nullptr : UNKNOWN_FORM;
}

// A record has the queries of a sequence from which it gains, for a head dim and a type of cache, as in "128/f16".
std::string case_of(int dim, WeightType type) { return std::to_string(dim) + "/" + weight_format(int(type))->name; }

bool is_case(const std::string & name) {
    return std::any_of(std::begin(DIMS), std::end(DIMS), [&](int dim) {
        return std::any_of(std::begin(TYPES), std::end(TYPES), [&](WeightType t) { return name == case_of(dim, t); });
    });
}

const char * why_slower(Target & target, const Tensor & node, const Problem & p) {
    if (const int most_unmasked = node.op_params[MOST_UNMASKED]; most_unmasked > 0 && p.n_key / 2 >= most_unmasked) {
        return "its mask is sparse, and the host may read only the keys that are seen";
    }
    if (4.0 * p.output_rows() * p.n_key * p.dim < LEAST_OPERATIONS) {
        return "the host is faster for so few queries and keys";
    }
    const char * reason = why_not_faster(target, "prefill_attention", case_of(p.dim, p.types.k), p.n_query);
    return reason ? reason : why_not_faster(target, "prefill_attention", case_of(p.dim, p.types.v), p.n_query);
}

struct PrefillStep {
    Problem problem;
    Plan plan;
    bool is_classified = false; // by an earlier step

    void run(const Resources & r) const {
        if (!is_classified) {
            classify(problem, plan, r.kept, r.ordinal, r.stream);
        }
        attend(problem, plan, r.kept, r.scratch, r.ordinal, r.stream);
    }
};

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (setting() == "off" || node.src[Q]->ne[1] <= MOST_QUERIES) {
        return {};
    }
    if (const char * reason = obstacle(node)) {
        return reason;
    }
    const Tensor &k = *node.src[K], &v = *node.src[V];
    const Problem p{problem_of(node), int(k.ne[0]), {WeightType(k.type), WeightType(v.type)}};
    const Plan chosen = plan(p, survey.target.card());
    if (const char * reason = setting() == "auto" ? why_slower(survey.target, node, p) : nullptr) {
        return reason;
    }
    survey.target.require_scratch(chosen.scratch_bytes, chosen.kept_bytes);
    prove(survey.target, p, chosen);
    const Count count{"prefill_attention", "wgmma", settings().log ? describe(p, chosen) : ""};
    return Take{Claim::of_node(survey.nodes, position),
                {{position, PrefillStep{p, chosen}}},
                {count},
                may_replay(int64_t(p.n_seq) * p.n_query)};
}

// All that the classes of the mask's tiles depend on, besides the values of the mask and of kv_rows.
auto tiling_of(const Tensor & node, const Problem & p) {
    return std::tuple(node.src[MASK], node.src[KV_ROWS], p.n_seq, p.n_query, p.group(), p.n_key, p.cache_rows(),
                      tile_keys(p.dim));
}

} // namespace

// A pass over a graph's steps. The classified mask stays in the kept part of scratch for the layers that follow.
void share_mask_tiles(const Nodes & nodes, Selection & selection) {
    const Step * before = nullptr;
    for (Take & take : selection.takes()) {
        const Step & step = take.steps.front();
        PrefillStep * const own = step.as<PrefillStep>();
        if (!own) {
            continue;
        }
        const Tensor & node = nodes[step.position];
        const auto is_stale = [&](const Tensor * t) {
            return t && selection.is_written(nodes, *t, before->position, step.position);
        };
        own->is_classified =
            before &&
            tiling_of(node, own->problem) == tiling_of(nodes[before->position], before->as<PrefillStep>()->problem) &&
            !is_stale(node.src[MASK]) && !is_stale(node.src[KV_ROWS]);
        take.counts.front().path = own->is_classified ? "wgmma" : "classify+wgmma";
        before = &step;
    }
}

extern const Rule RULE{
    "prefill_attention", false, {"FLASH_ATTN_EXT"}, examine, setting, [] { return setting() != "off"; }, is_case,
};

} // namespace ssd::prefill_attention
