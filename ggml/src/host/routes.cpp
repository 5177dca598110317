#include "host/routes.h"

#include "graph/rules.h"

namespace ssd::host {
namespace {

constexpr size_t MOST_FAMILIES = 1024; // a model that is split over devices has several graphs for each token
constexpr size_t MOST_IN_FAMILY = 32;  // a route for a whole model has about half a megabyte
constexpr size_t MOST_IN_TURN = 8;     // as many as a draft has lengths
constexpr size_t MOST_ANCHORS = MOST_FAMILIES * MOST_IN_FAMILY; // they outlive their owners

// None if they are more than a third.
std::vector<int> changed_nodes(const graph::Signature & before, const graph::Signature & now) {
    std::vector<int> changed;
    for (size_t i = 0; before.structure == now.structure && i < now.nodes.size(); ++i) {
        if (before.nodes[i] != now.nodes[i]) {
            changed.push_back(int(i));
        }
        if (changed.size() > now.nodes.size() / 3) {
            return {};
        }
    }
    return changed;
}

} // namespace

Route * Routes::find_by_uid(const graph::Graph & graph, uint64_t uid) noexcept {
    const auto found = uid != 0 ? families.find(key_of(graph)) : families.end();
    std::list<Route> * const routes = found == families.end() ? nullptr : &found->second.routes;
    return routes && !routes->empty() && routes->front().uid == uid ? &routes->front() : nullptr;
}

Route * Routes::find(const graph::Graph & graph, const graph::Signature & signature) {
    std::list<Route> & routes = family_of(graph).routes;
    const auto found = std::find_if(routes.begin(), routes.end(),
                                    [&](const Route & route) { return route.signature.whole == signature.whole; });
    if (found == routes.end()) {
        return nullptr;
    }
    const size_t age = std::distance(routes.begin(), found);
    found->n_return += age > 0 && age < MOST_IN_TURN;
    routes.splice(routes.begin(), routes, found);
    return &routes.front();
}

// A replayable graph that comes back after its route was renewed gets one of its own, as the two may go on taking
// turns.
Route * Routes::renew(const graph::Graph & graph, const graph::Nodes & nodes, graph::Target & target,
                      graph::Signature & signature) {
    Family & family = family_of(graph);
    const bool is_back = std::count(family.outgrown.begin(), family.outgrown.end(), signature.whole);
    for (auto route = family.routes.begin(); !is_back && route != family.routes.end(); ++route) {
        if (const std::vector<int> changed = changed_nodes(route->signature, signature); !changed.empty()) {
            std::list<Route> own; // which drops it if the rest fails
            own.splice(own.begin(), family.routes, route);
            if (route->selection.is_replayable()) {
                family.outgrown.push_front(route->signature.whole);
                family.outgrown.resize(std::min(family.outgrown.size(), MOST_IN_FAMILY));
            }
            if (!graph::renew(nodes, target, route->selection, changed)) {
                return nullptr;
            }
            route->signature = std::move(signature);
            family.routes.splice(family.routes.begin(), own);
            return &*route;
        }
    }
    return nullptr;
}

Route & Routes::add(const graph::Graph & graph, Route route) {
    grown = &family_of(graph);
    return grown->routes.emplace_front(std::move(route));
}

void Routes::trim() {
    if (families.size() > MOST_FAMILIES || anchors.size() > MOST_ANCHORS) {
        clear();
    } else if (grown && grown->routes.size() > MOST_IN_FAMILY) {
        grown->routes.pop_back();
    }
}

} // namespace ssd::host
