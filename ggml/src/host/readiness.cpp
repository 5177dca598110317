#include "host/readiness.h"

#include "graph/rules.h"
#include "host/attach.h"

#include <algorithm>

namespace ssd::host {
namespace {

// Where a rule takes work under `auto` with no tuning record.
enum class Untuned { ANYWHERE, WITH_BUILT_IN_COSTS };

struct Needs {
    bool (Card::*feature)() const = &Card::has_mma;
    Untuned untuned = Untuned::ANYWHERE;
};

// tests/explain/test_start_line_cards.py holds this to what the rules do.
Needs needs_of(std::string_view rule) {
    static constexpr std::pair<std::string_view, Needs> NEEDS[] = {
        {"mixer", {&Card::has_async_copies, Untuned::ANYWHERE}},
        {"indexer", {&Card::has_async_copies, Untuned::ANYWHERE}},
        {"router", {&Card::has_mma, Untuned::WITH_BUILT_IN_COSTS}},
        {"projection", {&Card::has_mma, Untuned::WITH_BUILT_IN_COSTS}},
        {"skinny", {&Card::has_async_copies, Untuned::WITH_BUILT_IN_COSTS}},
        {"skinny_experts", {&Card::has_async_copies, Untuned::WITH_BUILT_IN_COSTS}},
        {"experts", {&Card::has_async_copies, Untuned::WITH_BUILT_IN_COSTS}},
        {"decode_attention", {&Card::has_async_copies, Untuned::WITH_BUILT_IN_COSTS}},
        {"prefill_attention", {&Card::has_wgmma, Untuned::WITH_BUILT_IN_COSTS}},
        {"short_delta_net", {&Card::has_mma, Untuned::WITH_BUILT_IN_COSTS}},
        {"delta_net", {&Card::has_async_copies, Untuned::WITH_BUILT_IN_COSTS}},
    };
    const auto found = std::find_if(std::begin(NEEDS), std::end(NEEDS), [&](auto & row) { return row.first == rule; });
    return found == std::end(NEEDS) ? Needs{} : found->second;
}

// A setting that is no string only turns its rule on or off.
bool is_forced(const std::string & rule) {
    const json::Members all = graph::rule_settings();
    return std::any_of(all.begin(), all.end(), [&](const auto & setting) {
        return setting.first == rule && setting.second[0] == '"' && setting.second != json::string("auto");
    });
}

enum class State { UNUSED, UNTUNED, READY };

State state_of(const std::string & rule, const Card & card, const Findings & record) {
    const Needs needs = needs_of(rule);
    const auto whole = record.find(rule);
    if (!(card.*needs.feature)() || (whole != record.end() && whole->second.is_wrong)) {
        return State::UNUSED;
    }
    bool is_measured = false, gains = false;
    for (const auto & [key, finding] : record) {
        if (rule_of_key(key) == rule) {
            is_measured = true;
            gains |= !finding.runs.empty();
        }
    }
    const bool needs_no_record = needs.untuned == Untuned::ANYWHERE || card.has_built_in_costs();
    return gains || is_forced(rule) || (needs_no_record && whole == record.end()) ? State::READY
           : is_measured                                                          ? State::UNUSED
                                                                                  : State::UNTUNED;
}

} // namespace

const TuningRecord & record_of(const Abi & abi, const ListedCard & card) {
    return tuning_record({card.name, VERSION, card.facts, abi.version}, graph::may_be_recorded);
}

Readiness readiness(const Abi & abi, const std::vector<ListedCard> & cards) {
    Readiness found;
    for (const std::string & rule : graph::active_rules(abi.words, !cards.empty())) {
        State best = cards.empty() ? State::READY : State::UNUSED;
        for (const ListedCard & card : cards) {
            best = std::max(best, state_of(rule, card.facts, record_of(abi, card).findings));
        }
        if (best != State::UNUSED) {
            (best == State::READY ? found.rules : found.untuned).push_back(rule);
        }
    }
    return found;
}

} // namespace ssd::host
