#include "host/route.h"

namespace ssd::host {

using namespace graph;

const Stretch * run_steps(const Stretch * stretch, const Resources & resources) {
    do {
        stretch->step->run(resources);
    } while ((++stretch)->step && stretch->nodes.empty());
    return stretch;
}

// The rules read a node in about 0.5 us. With enough tokens, an eighth of the layers lasts as long as they need for the
// rest. No rule fuses a residual sum with the next norm, so nothing is lost between those.
int head_size(const Nodes & nodes) {
    constexpr int LEAST_NODES = 512;
    for (int i = nodes.size() / 8; nodes.size() >= LEAST_NODES && i < nodes.size() / 2; ++i) {
        const Tensor & node = nodes[i];
        if (const int before = nodes.is(node, "RMS_NORM") ? nodes.previous_work(i) : -1;
            before >= 0 && node.src[0] == &nodes[before] && nodes.is(nodes[before], "ADD")) {
            return node.n_element() > MOST_REPLAYED_TOKENS * node.ne[0] ? i : 0;
        }
    }
    return 0;
}

Route::Route(const Graph & graph, const Nodes & nodes, Selection chosen) : selection(std::move(chosen)) {
    for (const Step * step : selection.steps()) {
        stretches.push_back({{}, step});
    }
    if (stretches.empty()) {
        return;
    }
    stretches.push_back({});

    int position = 0;
    for (Stretch & stretch : stretches) {
        bool has_work = false;
        for (; position < (stretch.step ? stretch.step->position : nodes.size()); ++position) {
            if (!selection.is_claimed(position)) {
                stretch.nodes.push_back(graph.nodes[position]);
                has_work |= nodes.does_work(nodes[position]);
            }
        }
        if (!has_work) {
            stretch.nodes.clear();
        }
    }
}

int Route::count_runs() const {
    return int(std::count_if(stretches.begin(), stretches.end(), [&](const Stretch & stretch) {
        return stretch.step && (&stretch == &stretches.front() || !stretch.nodes.empty());
    }));
}

} // namespace ssd::host
