#include "graph/claim.h"

namespace ssd::graph {

Claim Claim::of_node(const Nodes & nodes, int position) {
    Claim claim;
    claim.add_result(position);
    claim.writes(nodes.range(nodes[position]), {position, position}, {0, 0});
    for (const Tensor * source : nodes[position].src) {
        if (source) {
            claim.reads(nodes.range(*source), {position, position}, {0, 0});
        }
    }
    return claim;
}

void Claim::add_result(int position) {
    positions.insert(std::upper_bound(positions.begin(), positions.end(), position), position);
}

void Claim::add_intermediate(int position) {
    add_result(position);
    unwritten.push_back(position);
}

void Claim::add_nodes(const std::vector<int> & chain, int result) {
    for (const int position : chain) {
        position == result ? add_result(position) : add_intermediate(position);
    }
}

int Claim::reads(const Range & range, Span positions, Span phases) {
    accesses.push_back({range, false, positions, phases, -1});
    return int(accesses.size()) - 1;
}

int Claim::writes(const Range & range, Span positions, Span phases, int over) {
    accesses.push_back({range, true, positions, phases, over});
    return int(accesses.size()) - 1;
}

Span Claim::reach() const {
    Span all = span();
    for (const Access & access : accesses) {
        all = Span::of({all.first, all.last, access.positions.first, access.positions.last});
    }
    return all;
}

int Claim::next_phase() const {
    int next = 0;
    for (const Access & access : accesses) {
        next = std::max(next, 1 + (access.phases.last == LAST_PHASE ? access.phases.first : access.phases.last));
    }
    return next;
}

} // namespace ssd::graph
