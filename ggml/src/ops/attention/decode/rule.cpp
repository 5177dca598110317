// The rule for a FLASH_ATTN_EXT node of a decode, with its neighbours.

#include "graph/rule.h"
#include "graph/tuned.h"
#include "ops/attention/decode/gain.h"
#include "ops/attention/decode/kernels.h"
#include "ops/attention/layer.h"
#include "ops/attention/node.h"
#include "ops/attention/proofs.h"
#include "runtime/settings.h"

namespace ssd::attention {
namespace {

using namespace graph;

constexpr auto setting = decode_setting;

const char * obstacle(const Tensor & node) {
    const Tensor &k = *node.src[K], &v = *node.src[V];
    if (setting() == "off") {
        return "GGML_SSD_DECODE_ATTENTION is off";
    }
    if (!has_known_dim(node)) {
        return "its head dim is not 64, 128 or 256";
    }
    if (!(is_quantized(k) && is_quantized(v)) && (k.type != v.type || (k.type != F16 && k.type != BF16))) {
        return "its K and V are not both F16 or both BF16";
    }
    if (k.type == BF16 && k.ne[0] != ring::DIM) {
        return "its cache is BF16, and its head dim is not 128";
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
// For a node with its neighbours, their dim follows, as in "16/2/256".
bool is_heads(const std::string & name) {
    return name.find_first_not_of("0123456789/") == name.npos && name.find('/') != name.npos;
}

struct DecodeStep {
    AttentionProblem problem;
    Plan plan;
    std::optional<CacheTypes> quantized;
    std::optional<Preparation> preparation;

    void run(const Resources & r) const {
        cuda::attend(problem, plan, r.scratch, r.ordinal, r.stream, quantized, preparation ? &*preparation : nullptr);
    }
};

// Where the node alone was found to gain, so does its layer.
const Finding * finding_of(Target & target, const AttentionProblem & p, const Layer * layer) {
    const std::string heads = format("%d/%d", p.n_head, p.n_kv_head);
    const Finding * const alone = p.dim == ring::DIM ? finding_for(target, "decode_attention", heads) : nullptr;
    return !layer || (alone && alone->covers(p.n_key))
               ? alone
               : finding_for(target, "decode_attention", heads + format("/%d", p.dim));
}

// What it saves, or why it saves nothing. A layer may lose a little, and still be kept for joining two runs of steps.
std::variant<double, const char *> saving_of(Target & target, const AttentionProblem & p, bool is_plain,
                                             const Plan & plan, const Layer * layer) {
    using Saving = std::variant<double, const char *>;
    if (setting() == "on") {
        return double(INFINITY);
    }
    if (const Finding * tuned = p.n_query == 1 && is_plain ? finding_of(target, p, layer) : nullptr) {
        return tuned->covers(p.n_key) ? Saving(TUNED_SAVING) : FOUND_SLOWER;
    }
    if (!target.card().has_built_in_costs()) {
        return "it is not known to be faster on this card";
    }
    if (layer) {
        return estimate_layer_saving(p, plan, layer->count_host_launches());
    }
    const double saving = estimate_saving(p, is_plain, plan);
    return saving > 0 ? Saving(saving) : SAVES_TOO_LITTLE;
}

Verdict take(const Survey & survey, int position, const AttentionProblem & problem, const Layer * layer) {
    const Tensor & node = survey.nodes[position];
    Target & target = survey.target;
    const Preparation * const preparation = layer ? &layer->preparation : nullptr;
    const Plan chosen = plan(problem, {}, target.card(), preparation);
    const bool is_plain = !is_quantized(*node.src[K]);
    const auto saving = saving_of(target, problem, is_plain, chosen, layer);
    if (const char * const * reason = std::get_if<const char *>(&saving)) {
        return *reason;
    }
    target.require_scratch(chosen.scratch_bytes);
    const CacheTypes types{WeightType(node.src[K]->type), WeightType(node.src[V]->type)};
    prove(target, problem, chosen, types, preparation);
    const DecodeStep step{problem, chosen, is_plain ? std::nullopt : std::optional(types),
                          layer ? std::optional(layer->preparation) : std::nullopt};
    Count count{"decode_attention", path_name(layer), settings().log ? describe(problem, chosen) : ""};
    if (layer && settings().log) {
        count.plan += layer->describe() + (chosen.prepares_inline ? "; prepared inline" : "") +
                      (chosen.is_resident ? ", with resident keys" : "");
    }
    return Take{layer ? layer->claim(chosen.n_split > 1) : Claim::of_node(survey.nodes, position),
                {{layer ? layer->last : position, step}},
                {count},
                true,
                std::get<double>(saving)};
}

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (node.src[Q]->ne[1] > MOST_QUERIES) {
        return {};
    }
    if (const char * reason = obstacle(node)) {
        return reason;
    }
    return take_layer(survey, position, problem_of(node), take);
}

} // namespace

extern const Rule RULE{
    "decode_attention", false, {"FLASH_ATTN_EXT"}, examine, setting, [] { return setting() != "off"; }, is_heads,
};

} // namespace ssd::attention
