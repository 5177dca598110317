// Fuses the takes of two rules that know nothing of each other.

#pragma once

#include "graph/rule.h"

namespace ssd::graph {

using RulesByOp = std::vector<std::vector<const Rule *>>; // those that start at each of the host's ops

// The offer's take, fused with the next node if one of that node's `rules` can absorb it.
Take settle(const Survey & survey, const Offer & offer, const RulesByOp & rules);

} // namespace ssd::graph
