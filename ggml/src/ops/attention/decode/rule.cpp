// The rule for one FLASH_ATTN_EXT node of a decode.

#include "graph/rule.h"
#include "graph/tuned.h"
#include "ops/attention/decode/gain.h"
#include "ops/attention/decode/kernels.h"
#include "ops/attention/decode/proof.h"
#include "ops/attention/node.h"
#include "ops/linear/skinny/rule.h"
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

const char * why_slower(const Survey & survey, int position, const AttentionProblem & p, const Plan & chosen) {
    Target & target = survey.target;
    // Waypoints are tried on the device, so they are asked for last.
    const auto is_cut = [&] { return !(survey.selection.is_replayable() && target.has_waypoints()); };
    const bool is_plain = !is_quantized(*survey.nodes[position].src[K]);
    const Finding * tuned = p.n_query == 1 && is_plain
                                ? finding_for(target, "decode_attention", format("%d/%d", p.n_head, p.n_kv_head))
                                : nullptr;
    if (tuned) {
        return !tuned->covers(p.n_key) ? FOUND_SLOWER
               : is_cut()              ? "it is not known to gain in a graph that is cut"
                                       : nullptr;
    }
    const int next = survey.nodes.next_work(position);
    const Entry entry = next >= 0 && skinny::would_take(survey, next) ? Entry::SHARED : Entry::WAYPOINT;
    const char * reason = why_no_gain(p, is_plain, chosen, target.card(), entry);
    return !reason && is_cut() ? why_no_gain(p, is_plain, chosen, target.card(), Entry::CUT) : reason;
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
    if (const char * reason = setting() == "auto" ? why_slower(survey, position, problem, chosen) : nullptr) {
        return reason;
    }
    target.require_scratch(chosen.scratch_bytes);
    const CacheTypes types{WeightType(node.src[K]->type), WeightType(node.src[V]->type)};
    prove(target, problem, chosen, types);
    const auto quantized = is_quantized(*node.src[K]) ? std::optional(types) : std::nullopt;
    const auto run = [=](const Resources & r) {
        cuda::attend(problem, chosen, r.scratch, r.ordinal, r.stream, quantized);
    };
    const Count count{"decode_attention", "split-kv", settings().log ? describe(problem, chosen) : ""};
    return Take{Claim::of_node(survey.nodes, position), {{position, run}}, {count}, true};
}

} // namespace

extern const Rule RULE{
    "decode_attention",
    false,
    {"FLASH_ATTN_EXT"},
    examine,
    [] { return json::Members{{"decode_attention", json::string(setting())}}; },
    [] { return setting() != "off"; },
    is_heads,
};

} // namespace ssd::attention
