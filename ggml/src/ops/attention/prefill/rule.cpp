// The rule for a FLASH_ATTN_EXT node of a prompt, with its neighbours.

#include "graph/rule.h"
#include "graph/tuned.h"
#include "ops/attention/layer.h"
#include "ops/attention/node.h"
#include "ops/attention/prefill/kernels.h"
#include "ops/attention/proofs.h"
#include "runtime/settings.h"

namespace ssd::prefill_attention {
namespace {

using namespace graph;
using namespace attention;

constexpr WeightType TYPES[] = {WeightType::F16, WeightType::BF16, WeightType::Q8_0, WeightType::Q4_0};
// Ours takes 16 microseconds at the least, and classifying 10. The neighbours are estimated to pay for half of that.
constexpr double LEAST_OPERATIONS = 8e9, LEAST_LAYER_OPERATIONS = 4e9;
constexpr int KEPT_MASKS = 2; // layers with a window and without may take turns

constexpr auto setting = prefill_setting;

template <class T, size_t N> bool is_among(const T (&all)[N], T value) {
    return std::find(all, all + N, value) != all + N;
}

const char * obstacle(const Tensor & node) {
    const Tensor &k = *node.src[K], &v = *node.src[V];
    if (!has_known_dim(node) && !has_latent_heads(node)) {
        return "its head dim is not 64, 128 or 256, nor is V the first 512 channels of K's 512 or 576";
    }
    if (!is_among(TYPES, WeightType(k.type)) || !is_among(TYPES, WeightType(v.type))) {
        return "its K or V is not F16, BF16, Q8_0 or Q4_0";
    }
    return has_none_beyond(node, OPERANDS, PARAMETERS) ? nullptr : UNKNOWN_FORM;
}

// A record has the queries of a sequence from which it gains, for a head dim and a type of cache, as in "128/f16".
std::string case_of(int dim, WeightType type) { return std::to_string(dim) + "/" + weight_format(int(type))->name; }

bool is_case(const std::string & name) {
    const auto has_dim = [&](int dim) {
        return std::any_of(std::begin(TYPES), std::end(TYPES), [&](WeightType t) { return name == case_of(dim, t); });
    };
    return std::any_of(std::begin(HEAD_DIMS), std::end(HEAD_DIMS), has_dim) ||
           std::any_of(std::begin(LATENT_HEAD_DIMS), std::end(LATENT_HEAD_DIMS), has_dim);
}

const char * why_slower(Target & target, const Tensor & node, const Problem & p, bool is_layer) {
    if (const int most_unmasked = node.op_params[MOST_UNMASKED]; most_unmasked > 0 && p.n_key / 2 >= most_unmasked) {
        return "its mask is sparse, and the host may read only the keys that are seen";
    }
    if (4.0 * p.output_rows() * p.n_key * p.dim < (is_layer ? LEAST_LAYER_OPERATIONS : LEAST_OPERATIONS)) {
        return "the host is faster for so few queries and keys";
    }
    const char * reason = why_not_faster(target, "prefill_attention", case_of(p.dim, p.types.k), p.n_query);
    return reason ? reason : why_not_faster(target, "prefill_attention", case_of(p.dim, p.types.v), p.n_query);
}

struct PrefillStep {
    Problem problem;
    Plan plan;
    int node; // its position
    std::optional<Preparation> preparation;
    bool is_classified = false; // by an earlier step
    int64_t kept_offset = 0;

    const char * path() const {
        return preparation ? (is_classified ? "prepare+wgmma" : "prepare+classify+wgmma")
                           : (is_classified ? "wgmma" : "classify+wgmma");
    }

    void run(const Resources & r) const {
        char * const kept = static_cast<char *>(r.kept) + kept_offset;
        if (!is_classified) {
            classify(problem, plan, kept, r.ordinal, r.stream);
        }
        attend(problem, plan, preparation ? &*preparation : nullptr, kept, r.scratch, r.ordinal, r.stream);
    }
};

Verdict take(const Survey & survey, int position, const AttentionProblem & problem, const Layer * layer) {
    const Tensor & node = survey.nodes[position];
    const Problem p{problem, {WeightType(node.src[K]->type), WeightType(node.src[V]->type)}};
    const Preparation * const preparation = layer ? &layer->preparation : nullptr;
    const Plan chosen = plan(p, survey.target.card(), preparation);
    if (const char * reason = setting() == "auto" ? why_slower(survey.target, node, p, layer) : nullptr) {
        return reason;
    }
    survey.target.require_scratch(chosen.scratch_bytes, lesser(KEPT_MASKS * chosen.kept_bytes, MOST_KEPT_BYTES));
    prove(survey.target, p, chosen, preparation);
    const PrefillStep step{p, chosen, position, layer ? std::optional(layer->preparation) : std::nullopt};
    const std::string line = settings().log ? describe(p, chosen) + (layer ? layer->describe() : "") : "";
    return Take{layer ? layer->claim(chosen.n_split > 1) : Claim::of_node(survey.nodes, position),
                {{layer ? layer->last : position, step}},
                {{"prefill_attention", step.path(), line}},
                may_replay(int64_t(p.n_seq) * p.n_query)};
}

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (setting() == "off" || node.src[Q]->ne[1] <= MOST_QUERIES) {
        return {};
    }
    if (const char * reason = obstacle(node)) {
        return reason;
    }
    const AttentionProblem problem = problem_of(node);
    return is_latent(problem.dim) ? take(survey, position, problem, nullptr)
                                  : take_layer(survey, position, problem, take);
}

// All that the classes of the mask's tiles depend on, besides the values of the mask and of kv_rows.
auto tiling_of(const Tensor & node, const Problem & p) {
    return std::tuple(node.src[MASK], node.src[KV_ROWS], p.n_seq, p.n_query, p.group(), p.n_key, p.cache_rows(),
                      tile_rows(p.dim), tile_keys(p.dim));
}

} // namespace

// A pass over a graph's steps. The masks that were classified last stay in the kept part of scratch for the layers that
// follow.
void share_mask_tiles(const Nodes & nodes, Selection & selection) {
    int64_t room = 1; // for one mask
    for (const Take & take : selection.takes()) {
        const PrefillStep * const step = take.steps.front().as<PrefillStep>();
        room = greater(room, step ? step->plan.kept_bytes : 0);
    }
    std::vector<const PrefillStep *> users(lesser<int64_t>(MOST_KEPT_BYTES / room, KEPT_MASKS)); // the last of each
    size_t next = 0;
    for (Take & take : selection.takes()) {
        PrefillStep * const own = take.steps.front().as<PrefillStep>();
        if (!own) {
            continue;
        }
        const Tensor & node = nodes[own->node];
        const auto found = std::find_if(users.begin(), users.end(), [&](const PrefillStep * before) {
            const auto is_stale = [&](const Tensor * t) {
                return t && selection.is_written(nodes, *t, before->node, own->node);
            };
            return before && tiling_of(node, own->problem) == tiling_of(nodes[before->node], before->problem) &&
                   !is_stale(node.src[MASK]) && !is_stale(node.src[KV_ROWS]);
        });
        own->is_classified = found != users.end();
        const size_t place = own->is_classified ? found - users.begin() : next++ % users.size();
        own->kept_offset = place * room;
        users[place] = own;
        take.counts.front().path = own->path();
    }
}

extern const Rule RULE{
    "prefill_attention", false, {"FLASH_ATTN_EXT"}, examine, setting, [] { return setting() != "off"; }, is_case,
};

} // namespace ssd::prefill_attention
