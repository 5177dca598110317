// Gives back to the host whatever does not pay.

#pragma once

#include "graph/selection.h"
#include "graph/target.h"

namespace ssd::graph {

// Each run of steps that no node of the host's interrupts costs a waypoint, or a cut in a graph that cannot stay whole.
// This keeps the takes that save the most after those costs. The others become refusals.
void prune(const Nodes & nodes, Target & target, Selection & selection);

} // namespace ssd::graph
