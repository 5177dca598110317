// Changes the order of nodes that have no memory yet.

#pragma once

#include "graph/nodes.h"

namespace ssd::patterns {

// Adjacent nodes of a graph, and a rank for each.
struct Stretch {
    Stretch(graph::Tensor ** first, graph::Tensor ** end, int rank);

    size_t index_of(const graph::Tensor * node) const; // its size, for a node that is outside
    size_t size() const { return members.size(); }

    // Lowers the ranks of each node's operands to its own, if that is under `limit`.
    void hoist_operands(int limit);

    // Sorts the graph's nodes by their ranks, unless a write in place would pass another use of its memory. No node's
    // rank may be less than that of one of its operands.
    void sort(const graph::Nodes & nodes) const;

    graph::Tensor ** const first;
    const std::vector<graph::Tensor *> members;
    std::vector<int> ranks; // with one more, which stands for all nodes that are outside

  private:
    bool would_swap_a_write(const graph::Nodes & nodes) const;
};

} // namespace ssd::patterns
