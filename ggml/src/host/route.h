// A graph in the order in which it runs: stretches of the host's nodes, and our steps between them.

#pragma once

#include "graph/selection.h"
#include "graph/signature.h"

namespace ssd::host {

// The nodes that stay with the host, then a step of ours unless the graph has ended.
struct Stretch {
    std::vector<graph::Tensor *> nodes;
    const graph::Step * step;
};

// Runs this stretch's step, and those after it that no node of the host's comes between. Returns the next stretch.
const Stretch * run_steps(const Stretch * stretch, const graph::Resources & resources);

// How many nodes of a prompt's graph are its *head*, which can run while the rules read the others. 0 if it has none.
int head_size(const graph::Nodes & nodes);

struct Route {
    Route() = default;
    Route(const graph::Graph & graph, const graph::Nodes & nodes, graph::Selection selection);

    int count_runs() const; // of steps that no node of the host's comes between. Each costs a cut or a waypoint.

    graph::Selection selection;
    std::vector<Stretch> stretches; // none if the host has it all
    graph::Signature signature;     // of the graph, if the route is kept for it
    uint64_t uid = 0;               // that the host last gave the graph

    // A graph that takes turns with others is replayed only if it has an anchor of its own.
    int n_return = 0; // how often it has come back soon after another
    bool has_anchor = false;

    // For a graph that stays whole: the host's nodes with a waypoint for each run, and where each of those begins.
    std::vector<graph::Tensor *> uncut;
    std::vector<const Stretch *> runs;
};

} // namespace ssd::host
