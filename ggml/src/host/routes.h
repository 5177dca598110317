// The routes of the graphs that a backend has run lately. In generation the GPU idles while the rules read a graph, and
// a server goes back and forth between a few shapes, each of which the host builds anew.

#pragma once

#include "graph/target.h"
#include "host/route.h"

#include <deque>
#include <list>
#include <map>

namespace ssd::host {

class Routes {
  public:
    // `uid` is the host's, which is the same until it builds the graph again; or 0.
    Route * find_by_uid(const graph::Graph & graph, uint64_t uid) noexcept;
    Route * find(const graph::Graph & graph, const graph::Signature & signature);

    // Makes a route for a graph that has this structure and mostly these nodes serve this one instead, as when the
    // cache has grown. NULL if there is none that can.
    Route * renew(const graph::Graph & graph, const graph::Nodes & nodes, graph::Target & target,
                  graph::Signature & signature);

    Route & add(const graph::Graph & graph, Route route);

    // Puts an *anchor*, a node that does nothing, before `nodes`. The host keeps a CUDA graph for each first node, so
    // all that are anchored for the same `owner` share one, and no others do.
    void anchor(std::vector<graph::Tensor *> & nodes, const void * owner) {
        nodes.insert(nodes.begin(), &anchors[owner]);
    }

    // Forgets the oldest, which takes a while. No route may be in use.
    void trim();
    void clear() { *this = {}; }

  private:
    struct Family {
        std::list<Route> routes;       // the latest first
        std::deque<uint64_t> outgrown; // the signatures that routes had before they were renewed
    };

    static const graph::Tensor * key_of(const graph::Graph & graph) {
        return graph.n_node > 0 ? graph.nodes[0] : nullptr;
    }
    Family & family_of(const graph::Graph & graph) { return families[key_of(graph)]; }

    std::map<const graph::Tensor *, Family> families; // by first node
    std::map<const void *, graph::Tensor> anchors;    // by owner
    Family * grown = nullptr;
};

} // namespace ssd::host
