#include "host/routes.h"

namespace ssd::host {
namespace {

constexpr size_t MOST_FAMILIES = 1024; // a model that is split over devices has several graphs for each token
constexpr size_t MOST_IN_FAMILY = 32;  // a route for a whole model has about half a megabyte

} // namespace

Route * Routes::find_by_uid(const graph::Graph & graph, uint64_t uid) {
    std::list<Route> & routes = family_of(graph).routes;
    return uid != 0 && !routes.empty() && routes.front().uid == uid ? &routes.front() : nullptr;
}

Route * Routes::find(const graph::Graph & graph, uint64_t signature) {
    std::list<Route> & routes = family_of(graph).routes;
    const auto found =
        std::find_if(routes.begin(), routes.end(), [&](const Route & route) { return route.signature == signature; });
    if (found == routes.end()) {
        return nullptr;
    }
    routes.splice(routes.begin(), routes, found);
    return &routes.front();
}

Route & Routes::add(const graph::Graph & graph, Route route) {
    grown = &family_of(graph);
    return grown->routes.emplace_front(std::move(route));
}

void Routes::trim() {
    if (families.size() > MOST_FAMILIES) {
        clear();
    } else if (grown && grown->routes.size() > MOST_IN_FAMILY) {
        grown->routes.pop_back();
    }
}

} // namespace ssd::host
