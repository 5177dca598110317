// A take is some of a graph's nodes that we run, and the steps that stand for them.

#pragma once

#include "graph/claim.h"
#include "graph/step.h"

#include <cmath>
#include <string>

namespace ssd::graph {

// A graph of up to this many tokens stays whole, so that the host can capture and replay it.
constexpr int MOST_REPLAYED_TOKENS = 127;

// One addition to the counters.
struct Count {
    const char * rule;
    const char * path; // NULL adds only a line to the log
    std::string plan;  // a line for the log, or empty
};

struct Take {
    Claim claim;
    std::vector<Step> steps; // ascending by position
    std::vector<Count> counts;
    bool is_replayable = false; // it has few tokens, and suits a graph that stays whole
    // In microseconds, beside the host's nodes and with no cost of getting to its steps. It is infinite where the rule
    // is forced, or has counted a cut in the graph itself.
    double saving = INFINITY;
    int origin = 0; // the position that its rule was asked about
};

} // namespace ssd::graph
