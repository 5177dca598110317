#include "rules/rules.h"

#include "common/counters.h"
#include "common/error.h"
#include "common/log.h"
#include "common/settings.h"
#include "rules/attention.h"
#include "rules/indexer.h"
#include "rules/mixer.h"
#include "rules/projection.h"
#include "rules/scan.h"

#include <algorithm>
#include <optional>

namespace ssd::rules {
namespace {

class Selector {
  public:
    Selector(const Nodes & nodes, Target & target)
        : nodes(nodes), target(target), projections(nodes, target, selection) {}

    Selection run() {
        for (int position = 0; position < nodes.size(); ++position) {
            const Tensor & node = nodes[position];
            if (node.op == nodes.words.ssm_scan && nodes.does_work(node)) {
                try_scan(position);
            } else if (target.is_gpu()) {
                try_gpu_rules(position);
            }
        }
        return std::move(selection);
    }

  private:
    // Notes why `rule` declines, unless it has no name.
    template <class Rule> auto attempt(const char * name, Rule rule) -> std::optional<decltype(rule())> {
        try {
            return rule();
        } catch (const std::runtime_error & refusal) {
            const Error * error = dynamic_cast<const Error *>(&refusal);
            if (error && (error->status == GGML_SSD_UNAVAILABLE || error->status == GGML_SSD_FAILED)) {
                warn(format("%s, so the host keeps that work", error->what()));
            }
            if (name) {
                selection.refusals.push_back({name, refusal.what()});
            }
            return std::nullopt;
        }
    }

    void try_scan(int position) {
        if (const char * reason = scan_obstacle(nodes[position])) {
            selection.refusals.push_back({"scan", reason});
        } else if (auto scan = attempt("scan", [&] { return take_scan(nodes, position, target); })) {
            auto mixer = attempt("mixer", [&] { return take_mixer(nodes, position, after_mixers, target); });
            const int last = mixer ? mixer->positions.back() : -1;
            if (!mixer || !try_mixer_with_projection(position, last)) {
                selection.add(std::move(mixer ? *mixer : *scan));
            }
            after_mixers = std::max(after_mixers, last + 1);
        }
    }

    // Has the output projection apply the mixer's norm, which saves a pass over y.
    bool try_mixer_with_projection(int position, int last) {
        const int next = nodes.next_work(last);
        if (next < 0 || !target.is_gpu() || !is_projection(nodes, nodes[next]) ||
            &nodes.base(*nodes[next].src[1]) != &nodes[last] || projection_obstacle(nodes[next], target)) {
            return false;
        }
        return attempt(nullptr,
                       [&] {
                           Activations handed{};
                           Take mixer = take_mixer(nodes, position, after_mixers, target, &handed);
                           Take projection = projections.take(next, &handed);
                           selection.add(std::move(mixer));
                           selection.add(std::move(projection));
                           return true;
                       })
            .has_value();
    }

    void try_gpu_rules(int position) {
        const Tensor & node = nodes[position];
        if (is_projection(nodes, node) && !selection.has_any({position})) {
            try_rule(
                "projection", [&] { return projection_obstacle(node, target); },
                [&] { return projections.take(position); });
        } else if (is_decode_attention(nodes, node)) {
            try_rule(
                "decode_attention", [&] { return attention_obstacle(node); },
                [&] { return take_attention(nodes, position, selection, target); });
        } else if (starts_indexer(nodes, position)) {
            try_rule(
                "indexer", [&] { return indexer_obstacle(nodes, position); },
                [&] { return take_indexer(nodes, position, target); });
        }
    }

    template <class Obstacle, class Rule> void try_rule(const char * name, Obstacle obstacle, Rule rule) {
        attempt(name, [&] {
            if (const char * reason = obstacle()) {
                selection.refusals.push_back({name, reason});
            } else {
                selection.add(rule());
            }
            return true;
        });
    }

    const Nodes & nodes;
    Target & target;
    Selection selection;
    ProjectionRule projections;
    int after_mixers = 0; // a mixer moves its nodes' work, so the spans of two must not overlap
};

} // namespace

void Selection::add(Take take) {
    positions.insert(take.positions.begin(), take.positions.end());
    takes.push_back(std::move(take));
}

bool Selection::has_any(const std::vector<int> & wanted) const {
    return std::any_of(wanted.begin(), wanted.end(), [&](int position) { return positions.count(position); });
}

bool Selection::has_step_between(int first, int last) const {
    return std::any_of(takes.begin(), takes.end(), [&](const Take & take) {
        return std::any_of(take.steps.begin(), take.steps.end(),
                           [&](const Step & step) { return first < step.position && step.position < last; });
    });
}

bool Selection::is_replayable() const {
    return std::all_of(takes.begin(), takes.end(), [](const Take & take) {
        return std::all_of(take.steps.begin(), take.steps.end(), [](const Step & step) { return step.is_replayable; });
    });
}

Selection select(const Nodes & nodes, Target & target) { return Selector(nodes, target).run(); }

void report(const Take & take) {
    for (const Count & count : take.counts) {
        counters::taken(count.rule, count.path);
        if (!count.plan.empty()) {
            warn(format("%s %s", count.rule, count.plan.c_str()));
        }
    }
}

void report(const Refusal & refusal) {
    counters::declined(refusal.rule, refusal.reason);
    if (settings().log) {
        warn(format("%s declined: %s", refusal.rule, refusal.reason.c_str()));
    }
}

} // namespace ssd::rules
