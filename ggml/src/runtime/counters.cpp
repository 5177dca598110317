#include "runtime/counters.h"

#include "runtime/arithmetic.h"
#include "runtime/json.h"

#include <mutex>

namespace ssd::counters {
namespace {

std::mutex mutex;

Totals & own() {
    static Totals & all = *new Totals;
    return all;
}

using Group = std::map<std::string, int64_t> Totals::*;
constexpr std::pair<const char *, Group> GROUPS[] = {{"uploads", &Totals::uploads}, {"inputs", &Totals::inputs}};

void count_copies(Group group, const char * name, int64_t amount) noexcept try {
    const std::lock_guard lock(mutex);
    (own().*group)[name] += amount;
} catch (const std::bad_alloc &) {
    // The copy matters more than its count.
}

void add_counts(int64_t & sum, int64_t count, int sign) { sum += sign * count; }

template <class Counts> void add_counts(Counts & sums, const Counts & counts, int sign) {
    for (const auto & [name, count] : counts) {
        add_counts(sums[name], count, sign);
    }
}

std::string by_name(const std::map<std::string, int64_t> & counts) {
    json::Members members;
    for (const auto & [name, count] : counts) {
        members.emplace_back(name, json::number(count));
    }
    return json::object(members);
}

std::string by_rule(const Totals::ByRule & rules) {
    json::Members members;
    for (const auto & [rule, counts] : rules) {
        members.emplace_back(rule, by_name(counts));
    }
    return json::object(members);
}

} // namespace

void Totals::add(const Totals & later, const Totals & earlier) {
    for (const auto member : {&Totals::paths, &Totals::reasons}) {
        add_counts(this->*member, later.*member, 1);
        add_counts(this->*member, earlier.*member, -1);
    }
    for (const auto & [name, group] : GROUPS) {
        add_counts(this->*group, later.*group, 1);
        add_counts(this->*group, earlier.*group, -1);
    }
    uncut_graphs += later.uncut_graphs - earlier.uncut_graphs;
    scratch_bytes = greater(scratch_bytes, later.scratch_bytes);
}

std::string Totals::json() const {
    json::Members sums;
    for (const auto & [rule, counts] : paths) {
        int64_t sum = 0;
        for (const auto & entry : counts) {
            sum += entry.second;
        }
        sums.emplace_back(rule, json::number(sum));
    }
    json::Members members{{"taken", json::object(sums)},
                          {"declined", by_rule(reasons)},
                          {"paths", by_rule(paths)},
                          {"uncut_graphs", json::number(uncut_graphs)},
                          {"scratch_bytes", json::number(scratch_bytes)}};
    for (const auto & [name, group] : GROUPS) {
        if (!(this->*group).empty()) {
            members.emplace_back(name, by_name(this->*group));
        }
    }
    return json::object(members);
}

std::optional<Totals> Totals::from_json(const std::string & text) {
    Totals totals;
    json::for_each_number(text, [&](const std::vector<std::string> & keys, int64_t number) {
        if (keys.size() == 3) {
            (keys[0] == "paths" ? totals.paths : totals.reasons)[keys[1]][keys[2]] = number;
        } else if (keys.size() == 2 && keys[0] != "taken") {
            (keys[0] == "uploads" ? totals.uploads : totals.inputs)[keys[1]] = number;
        } else if (keys.size() == 1) {
            (keys[0] == "uncut_graphs" ? totals.uncut_graphs : totals.scratch_bytes) = number;
        }
    });
    return totals.json() == text ? std::optional(totals) : std::nullopt;
}

void taken(const std::string & rule, const std::string & path) {
    const std::lock_guard lock(mutex);
    ++own().paths[rule][path];
}

void declined(const std::string & rule, const std::string & reason) {
    const std::lock_guard lock(mutex);
    ++own().reasons[rule][reason];
}

void uncut_graph() {
    const std::lock_guard lock(mutex);
    ++own().uncut_graphs;
}

void scratch(int64_t bytes) {
    const std::lock_guard lock(mutex);
    own().scratch_bytes = greater(own().scratch_bytes, bytes);
}

void uploads(const char * name, int64_t amount) noexcept { count_copies(&Totals::uploads, name, amount); }
void inputs(const char * name, int64_t amount) noexcept { count_copies(&Totals::inputs, name, amount); }

Totals read() {
    const std::lock_guard lock(mutex);
    return own();
}

} // namespace ssd::counters
