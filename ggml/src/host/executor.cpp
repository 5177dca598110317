#include "host/executor.h"

#include "common/counters.h"
#include "common/error.h"
#include "common/log.h"

#include <algorithm>

namespace ssd::host {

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

int Executor::compute(Graph & graph) {
    std::vector<rules::Take> takes;
    std::vector<Stretch> stretches;
    try {
        const rules::Nodes nodes(graph, stock.abi.words, stock.abi.ggml.nbytes);
        takes = rules::select(nodes, *this);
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
