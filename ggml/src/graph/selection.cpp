#include "graph/selection.h"

#include "runtime/counters.h"
#include "runtime/log.h"
#include "runtime/settings.h"

#include <utility>

namespace ssd::graph {
namespace {

bool clash(const Access & a, const Access & b) { return (a.is_write || b.is_write) && a.range.overlaps(b.range); }

bool clashes_with_itself(const Claim & claim) {
    for (int i = 0; i < int(claim.accesses.size()); ++i) {
        for (int j = 0; j < i; ++j) {
            const Access &a = claim.accesses[i], &b = claim.accesses[j];
            if (clash(a, b) && a.phases.meets(b.phases) && a.over != j && b.over != i) {
                return true;
            }
        }
    }
    return false;
}

bool hides_a_result(const Nodes & nodes, const Claim & claim) {
    const auto tensors = [&](const std::vector<int> & positions, const std::vector<int> & more) {
        std::vector<const Tensor *> found;
        found.reserve(positions.size() + more.size());
        for (const std::vector<int> * each : {&positions, &more}) {
            std::transform(each->begin(), each->end(), std::back_inserter(found), [&](int i) { return &nodes[i]; });
        }
        return found;
    };
    return !claim.unwritten.empty() &&
           !nodes.are_private(tensors(claim.unwritten, {}), tensors(claim.positions, claim.left_to_host));
}

} // namespace

std::vector<int> Selection::host_work(const Nodes & nodes, const Claim & claim, Span span) const {
    std::vector<int> positions;
    for (int i = span.first; i <= span.last; ++i) {
        if (!claimed[i] && nodes.does_work(nodes[i]) && !claim.has(i)) {
            positions.push_back(i);
        }
    }
    return positions;
}

// The host's nodes touch their own memory and their operands'. Other takes touch what they claim.
bool Selection::is_disturbed(const Nodes & nodes, const std::vector<int> & of_host, const Access & access) const {
    const auto touches = [&](const Tensor * tensor) { return tensor && nodes.range(*tensor).overlaps(access.range); };
    for (auto i = std::lower_bound(of_host.begin(), of_host.end(), access.positions.first);
         i != of_host.end() && *i <= access.positions.last; ++i) {
        const Tensor & node = nodes[*i];
        if (touches(&node) || (access.is_write && std::any_of(std::begin(node.src), std::end(node.src), touches))) {
            return true;
        }
    }
    for (int i = int(all.size()) - 1; i >= 0 && reach[i] >= access.positions.first; --i) {
        const std::vector<Access> & others = all[i].claim.accesses;
        if (all[i].claim.span().meets(access.positions) &&
            std::any_of(others.begin(), others.end(), [&](const Access & other) {
                return other.positions.meets(access.positions) && clash(other, access);
            })) {
            return true;
        }
    }
    return false;
}

const char * Selection::obstacle(const Nodes & nodes, const Claim & claim) const {
    const std::vector<int> & own = claim.positions;
    if (std::any_of(own.begin(), own.end(), [&](int position) { return claimed[position]; }) ||
        std::adjacent_find(own.begin(), own.end()) != own.end()) {
        return "one of its nodes is taken already";
    }
    if (hides_a_result(nodes, claim)) {
        return "another node, or the caller, reads one of its intermediates";
    }
    if (clashes_with_itself(claim)) {
        return "its output overlaps the memory of an input";
    }
    const std::vector<int> of_host = host_work(nodes, claim, claim.reach());
    const auto disturbed = [&](const Access & access) { return is_disturbed(nodes, of_host, access); };
    return std::any_of(claim.accesses.begin(), claim.accesses.end(), disturbed)
               ? "other nodes use its memory while it runs"
               : nullptr;
}

void Selection::vacate(size_t index) {
    all[index].claim.accesses.clear();
    for (const int position : all[index].claim.positions) {
        claimed[position] = false;
    }
}

// A route points at the steps, so they stay where they are.
void Selection::refill(size_t index, Take take) {
    std::copy(take.steps.begin(), take.steps.end(), all[index].steps.begin());
    all[index].claim = std::move(take.claim);
    all[index].counts = std::move(take.counts);
    for (const int position : all[index].claim.positions) {
        claimed[position] = true;
    }
}

void Selection::add(Take take) {
    reach.push_back(std::max(take.claim.span().last, reach.empty() ? 0 : reach.back()));
    for (const Step & step : take.steps) {
        reach.back() = std::max(reach.back(), step.position);
    }
    for (const int position : all.emplace_back(std::move(take)).claim.positions) {
        claimed[position] = true;
    }
}

bool Selection::is_replayable() const {
    return std::all_of(all.begin(), all.end(), [](const Take & take) { return take.is_replayable; });
}

void Selection::give_back(const Nodes & nodes, const std::vector<bool> & is_given_back, const char * reason) {
    if (std::find(is_given_back.begin(), is_given_back.end(), true) == is_given_back.end()) {
        return;
    }
    std::vector<Take> before = std::exchange(all, {});
    reach.clear();
    claimed.assign(claimed.size(), false);
    int last_given_back = -1; // a position. Each take was checked as if the host had the nodes of all later ones.
    for (size_t i = 0; i < before.size(); ++i) {
        const Claim & claim = before[i].claim;
        const bool overlaps = claim.reach().first <= last_given_back;
        const char * const why = is_given_back[i] ? reason : overlaps ? obstacle(nodes, claim) : nullptr;
        if (!why) {
            add(std::move(before[i]));
            continue;
        }
        last_given_back = std::max(last_given_back, claim.span().last);
        for (const Count & count : before[i].counts) {
            if (count.path) {
                refusals.push_back({count.rule, why, before[i].origin, before[i].saving});
            }
        }
    }
}

std::vector<const Step *> Selection::steps() const {
    std::vector<const Step *> steps;
    for (const Take & take : all) {
        std::transform(take.steps.begin(), take.steps.end(), std::back_inserter(steps), [](auto & s) { return &s; });
    }
    std::stable_sort(steps.begin(), steps.end(),
                     [](const Step * a, const Step * b) { return a->position < b->position; });
    return steps;
}

bool Selection::is_written(const Nodes & nodes, const Tensor & tensor, int first, int end) const {
    return is_disturbed(nodes, host_work(nodes, {}, {first, end - 1}),
                        {nodes.range(tensor), false, {first, end - 1}, {}, -1});
}

void Selection::report() const {
    for (const Refusal & refusal : refusals) {
        counters::declined(refusal.rule, refusal.reason);
        if (settings().log) {
            warn("%s declined: %s", refusal.rule, refusal.reason.c_str());
        }
    }
    for (const Take & take : all) {
        for (const Count & count : take.counts) {
            if (count.path) {
                counters::taken(count.rule, count.path);
            }
            if (!count.plan.empty()) {
                warn("%s %s", count.rule, count.plan.c_str());
            }
        }
    }
}

} // namespace ssd::graph
