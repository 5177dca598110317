#include "graph/rules.h"

#include "graph/fusion.h"
#include "graph/pruning.h"
#include "graph/tuned.h"
#include "runtime/log.h"

// Each has a folder in ops/, whose rule.cpp defines ssd::NAME::RULE. Of two rules for one node, the earlier is asked
// first.
// clang-format off
#define SSD_RULES(X)     \
    X(mixer)             \
    X(short_mixer)       \
    X(scan)              \
    X(short_delta_net)   \
    X(delta_net)         \
    X(router)            \
    X(skinny)            \
    X(projection)        \
    X(skinny_experts)    \
    X(experts)           \
    X(attention)         \
    X(prefill_attention) \
    X(indexer)           \
    X(sampler)
// clang-format on

#define SSD_DECLARE(op)                                                                                                \
    namespace ssd::op {                                                                                                \
    extern const graph::Rule RULE;                                                                                     \
    }
SSD_RULES(SSD_DECLARE)

// The ops' passes, which amend the steps that remain after pruning.
#define SSD_PASSES(X)                                                                                                  \
    X(linear, share_operands) X(linear, spread_blocks) X(prefill_attention, share_mask_tiles) X(sampler, gather_rows)

#define SSD_DECLARE_PASS(op, pass)                                                                                     \
    namespace ssd::op {                                                                                                \
    void pass(const graph::Nodes &, graph::Selection &);                                                               \
    }
SSD_PASSES(SSD_DECLARE_PASS)

namespace ssd::delta_net {
void arrange_mixers(graph::Graph &, const graph::Nodes &, graph::Target &);
}

namespace ssd::moe {
void arrange_blocks(graph::Graph &, const graph::Nodes &);
}

namespace ssd::attention {
void arrange_layers(graph::Graph &, const graph::Nodes &);
}

namespace ssd::linear {
void arrange_products(graph::Graph &, const graph::Nodes &);
}

namespace ssd::graph {
namespace {

#define SSD_ADDRESS(op) &ssd::op::RULE,
const Rule * const RULES[] = {SSD_RULES(SSD_ADDRESS)};

const char * missing_op(const Rule & rule, const Vocabulary & words) {
    const auto found = std::find_if(rule.ops.begin(), rule.ops.end(), [&](auto op) { return words.number_of(op) < 0; });
    return found == rule.ops.end() ? nullptr : found->data();
}

RulesByOp rules_by_op(const Vocabulary & words) {
    RulesByOp rules(words.ops.size());
    for (const Rule * rule : RULES) {
        if (words.number_of(*rule->ops.begin()) < 0) {
            continue; // the host is older than the models that it serves
        }
        if (const char * missing = missing_op(*rule, words)) {
            warn("the host has no op %s, so the rule %s is off", missing, rule->name);
        } else {
            rules[words.number_of(*rule->ops.begin())].push_back(rule);
        }
    }
    return rules;
}

// A rule may also decline by throwing.
std::optional<Take> ask(const Rule & rule, const RulesByOp & rules, const Survey & survey, int position,
                        std::vector<Refusal> & refusals) {
    Verdict verdict = rule.examine(survey, position);
    if (const Offer * offer = std::get_if<Offer>(&verdict)) {
        verdict = settle(survey, *offer, rules);
    }
    if (const char * const * reason = std::get_if<const char *>(&verdict)) {
        refusals.push_back({rule.name, *reason, position});
    }
    Take * const take = std::get_if<Take>(&verdict);
    if (!take) {
        return std::nullopt;
    }
    for (const Count & count : take->counts) {
        expect(!is_found_wrong(survey.target, count.rule), FOUND_WRONG);
    }
    const char * const obstacle = survey.obstacle(take->claim);
    expect(!obstacle, obstacle);
    take->origin = position;
    return std::move(*take);
}

// The first take that a rule has for this node. Those before it add their reasons to `refusals`.
std::optional<Take> take_at(const Survey & survey, int position, std::vector<Refusal> & refusals) {
    static const auto & rules = *new auto(rules_by_op(survey.nodes.words)); // a process has one host
    const Tensor & node = survey.nodes[position];
    if (size_t(node.op) >= rules.size() || rules[node.op].empty() || survey.selection.is_claimed(position) ||
        !survey.nodes.does_work(node)) {
        return std::nullopt;
    }
    for (const Rule * rule : rules[node.op]) {
        try {
            if (auto take = rule->runs_on_cpu || survey.target.is_gpu() ? ask(*rule, rules, survey, position, refusals)
                                                                        : std::nullopt) {
                return take;
            }
        } catch (const std::runtime_error & refusal) {
            const Error * error = dynamic_cast<const Error *>(&refusal);
            if (error && (error->status == GGML_SSD_UNAVAILABLE || error->status == GGML_SSD_FAILED)) {
                warn("%s, so the host keeps that work", error->what());
            }
            refusals.push_back({rule->name, refusal.what(), position});
        }
    }
    return std::nullopt;
}

void run_passes(const Nodes & nodes, Selection & selection) {
#define SSD_RUN_PASS(op, pass) ssd::op::pass(nodes, selection);
    SSD_PASSES(SSD_RUN_PASS)
}

constexpr double SAVING_DRIFT = 1; // microseconds by which a saving may turn before the takes are weighed again

bool can_stand_for(const Take & take, const Take & old) {
    const auto is_level = [](const Step & a, const Step & b) { return a.position == b.position; };
    return take.claim.positions == old.claim.positions && take.is_replayable == old.is_replayable &&
           std::equal(take.steps.begin(), take.steps.end(), old.steps.begin(), old.steps.end(), is_level) &&
           take.saving >= old.saving - SAVING_DRIFT;
}

} // namespace

Selection select(const Nodes & nodes, Target & target) {
    Selection selection(nodes.size());
    for (int position = 0; position < nodes.size(); ++position) {
        if (std::optional<Take> take = take_at({nodes, target, selection}, position, selection.refusals)) {
            selection.add(std::move(*take));
        }
    }
    prune(nodes, target, selection);
    run_passes(nodes, selection);
    return selection;
}

void arrange(Graph & graph, const Nodes & nodes, Target & target) {
    delta_net::arrange_mixers(graph, nodes, target);
    moe::arrange_blocks(graph, nodes);
    attention::arrange_layers(graph, nodes);
    linear::arrange_products(graph, nodes);
}

bool renew(const Nodes & nodes, Target & target, Selection & selection, const std::vector<int> & changed) {
    const Survey survey{nodes, target, selection};
    std::vector<Refusal> ignored;
    for (size_t i = 0; i < selection.takes().size(); ++i) {
        const Take & old = selection.takes()[i];
        const Span reach = old.claim.reach();
        if (const auto next = std::lower_bound(changed.begin(), changed.end(), reach.first);
            next != changed.end() && *next <= reach.last) {
            selection.vacate(i);
            std::optional<Take> take = take_at(survey, old.origin, ignored);
            if (!take || !can_stand_for(*take, old)) {
                return false;
            }
            selection.refill(i, std::move(*take));
        }
    }
    for (const int position : changed) {
        const std::optional<Take> take = take_at(survey, position, ignored);
        const auto was_given_back = [&](const Refusal & r) {
            return r.position == position && take->saving <= r.saving + SAVING_DRIFT;
        };
        if (take && std::none_of(selection.refusals.begin(), selection.refusals.end(), was_given_back)) {
            return false;
        }
    }
    run_passes(nodes, selection);
    return true;
}

std::vector<std::string> active_rules(const Vocabulary & words, bool has_gpu) {
    std::vector<std::string> names;
    for (const Rule * rule : RULES) {
        if (rule->is_on() && (rule->runs_on_cpu || has_gpu) && !missing_op(*rule, words)) {
            names.push_back(rule->name);
        }
    }
    return names;
}

bool may_be_recorded(const std::string & key, const std::string & engine) {
    const size_t colon = key.find(':');
    return std::any_of(std::begin(RULES), std::end(RULES), [&](const Rule * rule) {
        return key.substr(0, colon) == rule->name &&
               (colon == key.npos || (rule->has_case && rule->has_case(key.substr(colon + 1)))) &&
               (engine.empty() || (rule->has_engine && rule->has_engine(engine)));
    });
}

json::Members rule_settings() {
    json::Members all;
    for (const Rule * rule : RULES) {
        const auto * const setting = std::get_if<std::string_view (*)()>(&rule->settings);
        const json::Members own = setting ? json::Members{{rule->name, json::string((*setting)())}}
                                          : std::get<json::Members (*)()>(rule->settings)();
        all.insert(all.end(), own.begin(), own.end());
    }
    return all;
}

} // namespace ssd::graph
