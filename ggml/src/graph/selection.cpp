#include "graph/selection.h"

#include "runtime/counters.h"
#include "runtime/log.h"
#include "runtime/settings.h"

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

// The host's nodes touch their own memory and their operands'. Other takes touch what they claim.
bool Selection::is_disturbed(const Nodes & nodes, const Claim & claim, const Access & access) const {
    const auto touches = [&](const Tensor * tensor) { return tensor && nodes.range(*tensor).overlaps(access.range); };
    for (int i = access.positions.first; i <= access.positions.last; ++i) {
        const Tensor & node = nodes[i];
        if (!claimed[i] && !claim.has(i) && nodes.does_work(node) &&
            (touches(&node) || (access.is_write && std::any_of(std::begin(node.src), std::end(node.src), touches)))) {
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
    const auto disturbed = [&](const Access & access) { return is_disturbed(nodes, claim, access); };
    return std::any_of(claim.accesses.begin(), claim.accesses.end(), disturbed)
               ? "other nodes use its memory while it runs"
               : nullptr;
}

void Selection::add(const Nodes & nodes, Take take) {
    const char * reason = obstacle(nodes, take.claim);
    expect(!reason, reason);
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

const Step * Selection::last_step_before(int position, bool needs_digest) const {
    const Step * last = nullptr;
    for (int i = int(all.size()) - 1; i >= 0 && (!last || reach[i] > last->position); --i) {
        for (auto step = all[i].steps.rbegin(); step != all[i].steps.rend(); ++step) {
            const bool counts = step->position < position && !(needs_digest && step->digest.form.empty());
            last = counts && (!last || step->position > last->position) ? &*step : last;
        }
    }
    return last;
}

bool Selection::is_written_between(const Nodes & nodes, const Tensor & tensor, const Step & step, int position) const {
    return is_disturbed(nodes, {}, {nodes.range(tensor), false, {step.position, position - 1}, {}, -1});
}

Leftover Selection::leftover_at(const Nodes & nodes, int position) const {
    const Step * last = last_step_before(position, false);
    return last && last->leftover.tensor && !is_written_between(nodes, *last->leftover.tensor, *last, position)
               ? last->leftover
               : Leftover{};
}

bool Selection::has_digest_at(const Nodes & nodes, int position, const Digest & digest) const {
    const Step * last = last_step_before(position, true);
    const auto is_stale = [&](const Tensor * t) { return t && is_written_between(nodes, *t, *last, position); };
    return last && last->digest == digest && std::none_of(digest.sources.begin(), digest.sources.end(), is_stale);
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

size_t signature_of(const Nodes & nodes, const Take & take) {
    size_t hash = 0;
    for (const int position : take.claim.positions) {
        hash = mix(hash, nodes[position]);
        for (const Tensor * source : nodes[position].src) {
            hash = source ? mix(hash, *source) : hash;
        }
    }
    return hash;
}

size_t signature_of(const Graph & graph) {
    const auto mix_tensor = [](size_t hash, const Tensor & t) {
        const std::string_view before_name(reinterpret_cast<const char *>(&t), offsetof(Tensor, name));
        return mix(hash, std::array<size_t, 2>{std::hash<std::string_view>()(before_name), uintptr_t(&t)});
    };
    size_t hash = graph.is_part();
    for (int i = 0; i < graph.n_node; ++i) {
        hash = mix_tensor(hash + graph.use_count(graph.nodes[i]), *graph.nodes[i]);
        for (const Tensor * source : graph.nodes[i]->src) {
            hash = source && (i == 0 || source != graph.nodes[i - 1]) ? mix_tensor(hash, *source) : hash;
        }
    }
    return hash;
}

} // namespace ssd::graph
