#include "graph/fusion.h"

namespace ssd::graph {

Take settle(const Survey & survey, const Offer & offer, const RulesByOp & rules) {
    const Nodes & nodes = survey.nodes;
    const int next = offer.n_way > 0 && survey.target.is_gpu() ? nodes.next_work(offer.last_position) : -1;
    if (next < 0 || size_t(nodes[next].op) >= rules.size()) {
        return offer.closed();
    }
    for (const Rule * rule : rules[nodes[next].op]) {
        const bool is_reader = rule->absorber && rule->absorber->reads(survey, next, *offer.result);
        for (int way = 0; is_reader && way < offer.n_way; ++way) {
            if (auto fused = attempt([&] { return rule->absorber->absorb(survey, offer.open(way), next); })) {
                return std::move(*fused);
            }
        }
    }
    return offer.closed();
}

} // namespace ssd::graph
