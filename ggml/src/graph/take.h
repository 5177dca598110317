// A take is some of a graph's nodes that we run, and the steps that stand for them.

#pragma once

#include "graph/claim.h"

#include <functional>
#include <string>

namespace ssd::graph {

struct Resources {
    void * scratch; // all takes share it, so it lasts only until another's step
    // N_TICKET counters from which a launch's blocks can draw numbers in the order in which they come. Between launches
    // each is 0.
    unsigned * ticket;
    int ordinal; // -1 on the CPU
    void * stream;
    int thread, n_thread;  // on the CPU each thread runs a step, and all finish it before the next begins
    void * kept = nullptr; // on a GPU, the part of scratch that lasts until a step with another Digest
};

// A tensor's values in scratch, in a form that its rule numbers.
struct Leftover {
    const Tensor * tensor = nullptr;
    int form = 0;
};

// What a step works out from some of the graph's tensors, and leaves in Resources::kept for the steps of later layers.
struct Digest {
    std::vector<const Tensor *> sources;
    std::vector<int> form; // all else that it depends on; empty where a step has no digest

    bool operator==(const Digest & other) const { return sources == other.sources && form == other.form; }
};

struct Step {
    int position; // it runs where this node would have
    std::function<void(const Resources &)> run;
    Leftover leftover = {}; // for the next step to use
    Digest digest = {};
};

// One addition to the counters.
struct Count {
    const char * rule;
    const char * path; // NULL adds only a line to the log
    std::string plan;  // a line for the log, or empty
};

struct Take {
    Claim claim;
    std::vector<Step> steps;
    std::vector<Count> counts;
    // Its steps only queue kernels, which depend on nothing but scratch and its nodes, with their operands.
    bool is_replayable = false;
};

} // namespace ssd::graph
