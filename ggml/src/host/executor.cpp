#include "host/executor.h"

#include "common/arithmetic.h"
#include "common/counters.h"
#include "common/error.h"
#include "common/log.h"

#include <algorithm>

namespace ssd::host {

std::vector<rules::Take> Executor::choose(const rules::Nodes & nodes) {
    std::vector<rules::Take> takes = rules::select(nodes, *this);
    int64_t bytes = 0;
    for (const rules::Take & take : takes) {
        bytes = greater(bytes, take.scratch_bytes);
    }
    if (takes.empty() || reserve(bytes)) {
        counters::scratch(bytes);
        return takes;
    }
    const char * reason = "there is no memory for scratch";
    warn(format("%s, so the host runs as stock", reason));
    for (const rules::Take & take : takes) {
        for (const rules::Count & count : take.counts) {
            counters::declined(count.rule, reason);
        }
    }
    return {};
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

int Executor::compute(Graph & graph) {
    std::vector<rules::Take> takes;
    std::vector<Stretch> stretches;
    try {
        const rules::Nodes nodes(graph, stock.abi.words, stock.abi.ggml.nbytes);
        takes = choose(nodes);
        if (!takes.empty()) {
            stretches = cut(graph, nodes, takes);
        }
    } catch (const std::exception & error) {
        warn(format("%s, so the host runs as stock", error.what()));
    }
    if (stretches.empty()) {
        return stock.compute(stock.backend, &graph);
    }
    try {
        const int status = run(graph, stretches);
        for (const rules::Take & take : takes) {
            rules::report_taken(take);
        }
        counters::save_early();
        return status;
    } catch (const std::exception & error) {
        warn(format("a graph failed: %s", error.what()));
        return STATUS_FAILED;
    }
}

} // namespace ssd::host
