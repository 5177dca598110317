#include "host/executor.h"

#include "common/counters.h"
#include "common/error.h"
#include "common/log.h"

#include <algorithm>

namespace ssd::host {
namespace {

constexpr size_t MOST_ROUTES = 1024; // a model that is split over devices has several graphs for each token

} // namespace

// A size that has failed is not tried again, as each node would pay for the attempt.
void Executor::require_scratch(int64_t bytes) {
    if (bytes > scratch_bytes && bytes < refused_bytes) {
        (grow_scratch(bytes) ? scratch_bytes : refused_bytes) = bytes;
        counters::scratch(scratch_bytes);
    }
    if (bytes > scratch_bytes) {
        throw Error(GGML_SSD_UNAVAILABLE, "there is no memory for scratch");
    }
}

std::vector<Executor::Stretch> Executor::cut(const Graph & graph, const rules::Nodes & nodes,
                                             const std::vector<rules::Take> & takes) {
    std::vector<bool> taken(graph.n_node);
    std::vector<const rules::Step *> steps;
    for (const rules::Take & take : takes) {
        for (const int position : take.positions) {
            taken[position] = true;
        }
        for (const rules::Step & step : take.steps) {
            steps.push_back(&step);
        }
    }
    std::stable_sort(steps.begin(), steps.end(), [](auto * a, auto * b) { return a->position < b->position; });
    steps.push_back(nullptr);

    std::vector<Stretch> stretches;
    int position = 0;
    for (const rules::Step * step : steps) {
        Stretch stretch{{}, step};
        bool has_work = false;
        for (; position < (step ? step->position : graph.n_node); ++position) {
            if (!taken[position]) {
                stretch.nodes.push_back(graph.nodes[position]);
                has_work |= nodes.does_work(*graph.nodes[position]);
            }
        }
        if (!has_work) {
            stretch.nodes.clear();
        }
        stretches.push_back(std::move(stretch));
    }
    return stretches;
}

Executor::Route Executor::find_route(const Graph & graph) {
    try {
        const rules::Nodes nodes(graph, stock.abi.words, stock.abi.ggml.nbytes);
        Route route{0, rules::select(nodes, *this), {}};
        if (!route.selection.takes.empty()) {
            route.stretches = cut(graph, nodes, route.selection.takes);
        }
        if (stock.abi.graphs_have_uid && route.selection.is_replayable()) {
            route.uid = graph.uid;
        }
        return route;
    } catch (const std::exception & error) {
        warn(format("%s, so the host runs as stock", error.what()));
        return {};
    }
}

// The counting comes last, when a GPU already has its work.
int Executor::follow(Route & route, Graph & graph) {
    const bool takes_some = !route.stretches.empty();
    int status = takes_some ? STATUS_FAILED : stock.compute(stock.backend, &graph);
    try {
        status = takes_some ? run(graph, route) : status;
        for (const rules::Refusal & refusal : route.selection.refusals) {
            rules::report(refusal);
        }
        for (const rules::Take & take : route.selection.takes) {
            rules::report(take);
        }
        if (takes_some) {
            counters::save_early();
        }
    } catch (const std::exception & error) {
        warn(format("a graph failed: %s", error.what()));
    }
    return status;
}

// In generation the GPU idles while the rules read a graph. The host gives a graph a new uid whenever it changes it.
int Executor::compute(Graph & graph) {
    const Tensor * key = graph.n_node > 0 ? graph.nodes[0] : nullptr;
    if (const auto known = routes.find(key); known != routes.end() && known->second.uid == graph.uid) {
        return follow(known->second, graph);
    }
    Route route = find_route(graph);
    const int status = follow(route, graph);
    if (route.uid != 0) {
        if (routes.size() == MOST_ROUTES) {
            routes.clear();
        }
        routes[key] = std::move(route);
    }
    return status;
}

} // namespace ssd::host
