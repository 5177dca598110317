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
    X(indexer)
// clang-format on

#define SSD_DECLARE(op)                                                                                                \
    namespace ssd::op {                                                                                                \
    extern const graph::Rule RULE;                                                                                     \
    }
SSD_RULES(SSD_DECLARE)

// The ops' passes, which amend the steps that remain after pruning.
#define SSD_PASSES(X) X(linear, share_operands) X(prefill_attention, share_mask_tiles)

#define SSD_DECLARE_PASS(op, pass)                                                                                     \
    namespace ssd::op {                                                                                                \
    void pass(const graph::Nodes &, graph::Selection &);                                                               \
    }
SSD_PASSES(SSD_DECLARE_PASS)

namespace ssd::delta_net {
void arrange_mixers(graph::Graph &, const graph::Nodes &, graph::Target &);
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

void apply(const Rule & rule, const RulesByOp & rules, const Nodes & nodes, int position, Target & target,
           Selection & selection) {
    try {
        const Survey survey{nodes, target, selection};
        Verdict verdict = rule.examine(survey, position);
        if (const Offer * offer = std::get_if<Offer>(&verdict)) {
            verdict = settle(survey, *offer, rules);
        }
        if (Take * take = std::get_if<Take>(&verdict)) {
            for (const Count & count : take->counts) {
                expect(!is_found_wrong(target, count.rule), FOUND_WRONG);
            }
            selection.add(nodes, std::move(*take));
        } else if (const char * const * reason = std::get_if<const char *>(&verdict)) {
            selection.refusals.push_back({rule.name, *reason});
        }
    } catch (const std::runtime_error & refusal) {
        const Error * error = dynamic_cast<const Error *>(&refusal);
        if (error && (error->status == GGML_SSD_UNAVAILABLE || error->status == GGML_SSD_FAILED)) {
            warn("%s, so the host keeps that work", error->what());
        }
        selection.refusals.push_back({rule.name, refusal.what()});
    }
}

} // namespace

Selection select(const Nodes & nodes, Target & target) {
    static const auto & rules = *new auto(rules_by_op(nodes.words)); // a process has one host
    Selection selection(nodes.size());
    for (int position = 0; position < nodes.size(); ++position) {
        const Tensor & node = nodes[position];
        if (size_t(node.op) >= rules.size() || !nodes.does_work(node)) {
            continue;
        }
        for (const Rule * rule : rules[node.op]) {
            if (!selection.is_claimed(position) && (rule->runs_on_cpu || target.is_gpu())) {
                apply(*rule, rules, nodes, position, target, selection);
            }
        }
    }
    prune(nodes, target, selection);
#define SSD_RUN_PASS(op, pass) ssd::op::pass(nodes, selection);
    SSD_PASSES(SSD_RUN_PASS)
    return selection;
}

void arrange(Graph & graph, const Nodes & nodes, Target & target) { delta_net::arrange_mixers(graph, nodes, target); }

std::vector<std::string> active_rules(const Vocabulary & words, bool has_gpu) {
    std::vector<std::string> names;
    for (const Rule * rule : RULES) {
        if (rule->is_on() && (rule->runs_on_cpu || has_gpu) && !missing_op(*rule, words)) {
            names.push_back(rule->name);
        }
    }
    return names;
}

bool is_record_key(const std::string & key) {
    const size_t colon = key.find(':');
    return std::any_of(std::begin(RULES), std::end(RULES), [&](const Rule * rule) {
        return key.substr(0, colon) == rule->name &&
               (colon == key.npos || (rule->has_case && rule->has_case(key.substr(colon + 1))));
    });
}

json::Members rule_settings() {
    json::Members all;
    for (const Rule * rule : RULES) {
        const json::Members own = rule->settings();
        all.insert(all.end(), own.begin(), own.end());
    }
    return all;
}

} // namespace ssd::graph
