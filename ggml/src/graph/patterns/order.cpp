#include "graph/patterns/order.h"

#include "runtime/arithmetic.h"

#include <algorithm>
#include <numeric>

namespace ssd::patterns {

using namespace graph;

Stretch::Stretch(Tensor ** first, Tensor ** end, int rank)
    : first(first), members(first, end), ranks(members.size() + 1, rank) {}

size_t Stretch::index_of(const Tensor * node) const {
    return std::find(members.begin(), members.end(), node) - members.begin();
}

void Stretch::hoist_operands(int limit) {
    for (size_t i = size(); i-- > 0;) {
        for (const Tensor * operand : members[i]->src) {
            if (operand && ranks[i] < limit) {
                int & rank = ranks[index_of(operand)];
                rank = lesser(rank, ranks[i]);
            }
        }
    }
}

// Edges do not show that a node writes in place what another uses.
bool Stretch::would_swap_a_write(const Nodes & nodes) const {
    for (size_t i = 0; i < size(); ++i) {
        const Tensor * const written = nodes.is_view(*members[i]) ? nullptr : members[i]->view_src;
        const auto is_written = [&](const Tensor * t) { return t && (t == written || t->view_src == written); };
        for (size_t j = 0; written && j < size(); ++j) {
            const Tensor & other = *members[j];
            if (ranks[lesser(i, j)] > ranks[greater(i, j)] && !nodes.is_view(other) &&
                (is_written(&other) || std::any_of(other.src, std::end(other.src), is_written))) {
                return true;
            }
        }
    }
    return false;
}

void Stretch::sort(const Nodes & nodes) const {
    if (would_swap_a_write(nodes)) {
        return;
    }
    std::vector<size_t> order(size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return ranks[a] < ranks[b]; });
    std::transform(order.begin(), order.end(), first, [&](size_t i) { return members[i]; });
}

} // namespace ssd::patterns
