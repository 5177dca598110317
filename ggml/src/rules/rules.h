// Chooses the nodes of a graph that we run, and the steps that stand for them.

#pragma once

#include "ggml-ssd.h"
#include "rules/nodes.h"

#include <functional>
#include <string>

namespace ssd::rules {

// The device that a graph runs on. On a GPU, both functions throw an Error where CUDA cannot be used.
class Target {
  public:
    virtual ~Target() = default;
    virtual ggml_ssd_device facts() = 0;
    virtual int ordinal() = 0; // -1 for the CPU
};

struct Resources {
    void * scratch; // all takes share it, so it keeps nothing from one position to another
    int ordinal;
    void * stream;
    int thread, n_thread; // on the CPU each thread runs a step, and all finish it before the next begins
};

struct Step {
    int position; // it runs where this node would have
    std::function<void(const Resources &)> run;
};

struct Take {
    std::vector<const char *> rules; // those that it counts for
    const char * path;
    std::string plan;           // in one line, where GGML_SSD_LOG asks for it
    std::vector<int> positions; // of the nodes that the host leaves out, ascending
    std::vector<Step> steps;
    int64_t scratch_bytes;
};

// Counts and logs what it declines.
std::vector<Take> select(const Nodes & nodes, Target & target);

void report_taken(const Take & take);

} // namespace ssd::rules
