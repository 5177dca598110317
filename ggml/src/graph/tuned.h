// What a rule asks of the card's tuning record.

#pragma once

#include "graph/target.h"

#include <algorithm>

namespace ssd::graph {

inline constexpr char UNTUNED[] = "it is not known to be faster on this card: run `ggml-ssd tune`";
inline constexpr char FOUND_SLOWER[] = "`ggml-ssd tune` found no gain at this size on this card";
inline constexpr char FOUND_WRONG[] = "`ggml-ssd tune` found its results wrong on this card";

// Microseconds that a take saves at the least, where a trial has found it to pay for a waypoint of its own.
constexpr double TUNED_SAVING = 4;

// NULL if there is none. A rule that has no cases names none.
inline const Finding * finding_for(Target & target, const std::string & rule, const std::string & which = "") {
    const Findings & record = target.record().findings;
    const auto found = record.find(which.empty() ? rule : rule + ":" + which);
    return found == record.end() ? nullptr : &found->second;
}

inline bool is_found_wrong(Target & target, const std::string & rule) {
    const Finding * found = finding_for(target, rule);
    return found && found->is_wrong;
}

// For a rule that is on until it is found to lose.
inline bool is_found_slower(Target & target, const std::string & rule, int64_t size) {
    const Finding * found = finding_for(target, rule);
    return found && !found->is_wrong && !found->covers(size);
}

// For a rule that is off until it is found to win, which on Hopper it has been. NULL where it has.
inline const char * why_not_faster(Target & target, const std::string & rule, const std::string & which, int64_t size) {
    const Finding * found = finding_for(target, rule, which);
    if (is_found_wrong(target, rule)) {
        return FOUND_WRONG;
    }
    return found                                ? (found->covers(size) ? nullptr : FOUND_SLOWER)
           : target.card().has_built_in_costs() ? nullptr
                                                : UNTUNED;
}

// Whether a record can name this among the values of a rule's setting. Those that round to FP8 are the user's to ask
// for.
inline bool is_engine_among(std::initializer_list<std::string_view> values, std::string_view name) {
    return std::count(values.begin(), values.end(), name) && name != "auto" && name != "on" && name != "off" &&
           name.substr(0, 3) != "fp8";
}

// What the plan is to go by: under "auto" the engine that was found fastest, and otherwise the rule's setting.
inline std::string_view engine_for(Target & target, const std::string & rule, const std::string & which, int64_t size,
                                   std::string_view setting) {
    const Finding * found = setting == "auto" ? finding_for(target, rule, which) : nullptr;
    if (const Finding::Run * run = found ? found->run_at(size) : nullptr; run && !run->engine.empty()) {
        return run->engine;
    }
    return setting == "on" && !target.trial_engine().empty() ? target.trial_engine() : setting;
}

} // namespace ssd::graph
