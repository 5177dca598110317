// The rule for one FLASH_ATTN_EXT node of a decode.

#include "graph/rule.h"
#include "graph/tuned.h"
#include "ops/attention/decode/gain.h"
#include "ops/attention/decode/kernels.h"
#include "ops/attention/node.h"
#include "ops/attention/proofs.h"
#include "runtime/settings.h"

namespace ssd::attention {
namespace {

using namespace graph;

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_DECODE_ATTENTION", {"auto", "on", "off"});
    return read;
}

const char * obstacle(const Tensor & node) {
    const Tensor &k = *node.src[K], &v = *node.src[V];
    if (setting() == "off") {
        return "GGML_SSD_DECODE_ATTENTION is off";
    }
    if (k.ne[0] != ring::DIM || v.ne[0] != ring::DIM) {
        return "its head dim is not 128";
    }
    if (!(is_quantized(k) && is_quantized(v)) && (k.type != v.type || (k.type != F16 && k.type != BF16))) {
        return "its K and V are not both F16 or both BF16";
    }
    if (setting() == "auto" && k.type == BF16) {
        return "the host is more precise for a BF16 cache";
    }
    if (settings().host_forks_streams) {
        return FORKED_STREAMS;
    }
    return has_none_beyond(node, OPERANDS, PARAMETERS) ? nullptr : UNKNOWN_FORM;
}

// A record has the keys from which one query a sequence gains, through a waypoint. A case is the heads, as in "32/2".
bool is_heads(const std::string & name) {
    return name.find_first_not_of("0123456789/") == name.npos && name.find('/') != name.npos;
}

struct DecodeStep {
    AttentionProblem problem;
    Plan plan;
    std::optional<CacheTypes> quantized;

    void run(const Resources & r) const { cuda::attend(problem, plan, r.scratch, r.ordinal, r.stream, quantized); }
};

// What it saves, or why it saves nothing.
std::variant<double, const char *> saving_of(Target & target, const AttentionProblem & p, bool is_plain,
                                             const Plan & plan) {
    const Finding * tuned = p.n_query == 1 && is_plain
                                ? finding_for(target, "decode_attention", format("%d/%d", p.n_head, p.n_kv_head))
                                : nullptr;
    if (setting() == "on") {
        return double(INFINITY);
    }
    if (tuned) {
        return tuned->covers(p.n_key) ? std::variant<double, const char *>(TUNED_SAVING) : FOUND_SLOWER;
    }
    if (!target.card().has_built_in_costs()) {
        return "it is not known to be faster on this card";
    }
    const double saving = estimate_saving(p, is_plain, plan);
    return saving > 0 ? std::variant<double, const char *>(saving) : SAVES_TOO_LITTLE;
}

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (node.src[Q]->ne[1] > MOST_QUERIES) {
        return {};
    }
    if (const char * reason = obstacle(node)) {
        return reason;
    }
    Target & target = survey.target;
    const AttentionProblem problem = problem_of(node);
    const Plan chosen = plan(problem, {}, target.card());
    const bool is_plain = !is_quantized(*node.src[K]);
    const auto saving = saving_of(target, problem, is_plain, chosen);
    if (const char * const * reason = std::get_if<const char *>(&saving)) {
        return *reason;
    }
    target.require_scratch(chosen.scratch_bytes);
    const CacheTypes types{WeightType(node.src[K]->type), WeightType(node.src[V]->type)};
    prove(target, problem, chosen, types);
    const DecodeStep step{problem, chosen, is_plain ? std::nullopt : std::optional(types)};
    const Count count{"decode_attention", "split-kv", settings().log ? describe(problem, chosen) : ""};
    return Take{Claim::of_node(survey.nodes, position), {{position, step}}, {count}, true, std::get<double>(saving)};
}

} // namespace

extern const Rule RULE{
    "decode_attention", false, {"FLASH_ATTN_EXT"}, examine, setting, [] { return setting() != "off"; }, is_heads,
};

} // namespace ssd::attention
