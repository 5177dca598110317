#include "graph/pruning.h"

#include <numeric>

namespace ssd::graph {
namespace {

// In microseconds on an H100. A waypoint is a launch of its own, and the launch after it cannot start early.
constexpr double WAYPOINT_COST = 2.5, CUT_COST = 35;
constexpr double SURE_SAVING = 1e6; // stands for infinity in sums

bool has_host_work_between(const Nodes & nodes, const Selection & selection, const Take & before, const Take & after) {
    return !selection.host_work(nodes, {}, {before.steps.back().position + 1, after.steps.front().position - 1})
                .empty();
}

// Which takes to give back. Going through them in order, it carries the best total that ends with a take kept and the
// best that ends with it given back, and then follows the choices backwards. A take that saves nothing stays in its
// run.
std::vector<bool> unprofitable(const Nodes & nodes, const Selection & selection, double run_cost) {
    const std::vector<Take> & takes = selection.takes();
    std::vector<size_t> order(takes.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
        return takes[a].steps.front().position < takes[b].steps.front().position;
    });

    struct Before {
        bool if_kept, if_given_back; // whether the take before is then kept
    };
    std::vector<Before> choices(takes.size());
    double kept = -INFINITY, given_back = 0;
    for (size_t i = 0; i < order.size(); ++i) {
        const Take & take = takes[order[i]];
        const bool is_adjacent = i > 0 && !has_host_work_between(nodes, selection, takes[order[i - 1]], take);
        const double continued = kept - (is_adjacent ? 0 : run_cost), begun = given_back - run_cost;
        choices[i] = {continued >= begun, kept >= given_back};
        given_back = std::max(kept, given_back);
        kept = std::max(continued, begun) + std::min(take.saving, SURE_SAVING);
    }

    std::vector<bool> is_given_back(takes.size());
    bool is_kept = kept >= given_back;
    for (size_t i = order.size(); i-- > 0; is_kept = is_kept ? choices[i].if_kept : choices[i].if_given_back) {
        is_given_back[order[i]] = !is_kept;
    }
    return is_given_back;
}

} // namespace

void prune(const Nodes & nodes, Target & target, Selection & selection) {
    const std::vector<Take> & takes = selection.takes();
    if (std::all_of(takes.begin(), takes.end(), [](const Take & take) { return take.saving == INFINITY; })) {
        return;
    }
    const bool is_whole = selection.is_replayable() && target.has_waypoints();
    selection.give_back(nodes, unprofitable(nodes, selection, is_whole ? WAYPOINT_COST : CUT_COST),
                        is_whole ? SAVES_TOO_LITTLE : "it would save less than a cut in the graph costs");
}

} // namespace ssd::graph
