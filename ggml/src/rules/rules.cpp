#include "rules/rules.h"

#include "common/counters.h"
#include "common/error.h"
#include "common/log.h"
#include "common/settings.h"
#include "rules/mixer.h"
#include "rules/scan.h"

#include <optional>

namespace ssd::rules {
namespace {

void report_declined(const char * rule, const std::string & reason, bool always_said = false) {
    counters::declined(rule, reason);
    if (always_said || settings().log) {
        warn(format("%s declined: %s", rule, reason.c_str()));
    }
}

template <class Rule> std::optional<Take> attempt(const char * name, Rule rule) {
    try {
        return rule();
    } catch (const Mismatch & mismatch) {
        report_declined(name, mismatch.reason);
    } catch (const Error & error) {
        report_declined(name, error.what(), error.status == GGML_SSD_UNAVAILABLE || error.status == GGML_SSD_FAILED);
    }
    return std::nullopt;
}

} // namespace

std::vector<Take> select(const Nodes & nodes, Target & target) {
    std::vector<Take> takes;
    int first_free = 0; // a mixer moves its nodes' work, so the spans of two must not overlap
    for (int position = 0; position < nodes.size(); ++position) {
        const Tensor & node = nodes[position];
        if (node.op != nodes.words.ssm_scan || !nodes.does_work(node)) {
            continue;
        }
        if (const char * reason = scan_obstacle(node)) {
            report_declined("scan", reason);
        } else if (auto scan = attempt("scan", [&] { return take_scan(nodes, position, target); })) {
            auto mixer = attempt("mixer", [&] { return take_mixer(nodes, position, first_free, target); });
            takes.push_back(std::move(mixer ? *mixer : *scan));
            first_free = std::max(first_free, takes.back().positions.back() + 1);
        }
    }
    return takes;
}

void report_taken(const Take & take) {
    for (const char * rule : take.rules) {
        counters::taken(rule, take.path);
    }
    if (settings().log) {
        warn(format("%s %s", take.rules.back(), take.plan.c_str()));
    }
}

} // namespace ssd::rules
