// Chooses the nodes of a graph that we run, and the steps that stand for them.

#pragma once

#include "ggml-ssd.h"
#include "rules/nodes.h"

#include <functional>
#include <set>
#include <string>

namespace ssd::rules {

// The device that a graph runs on. On a GPU, all but the first throw an Error where CUDA cannot be used.
class Target {
  public:
    virtual ~Target() = default;
    virtual bool is_gpu() const = 0;
    virtual int ordinal() = 0;
    virtual ggml_ssd_device facts() = 0;
    virtual const std::string & name() = 0;

    // Whether replayable steps can run without a cut in the graph.
    virtual bool has_waypoints() { return false; }

    // Makes scratch at least this large, or throws an Error and leaves it as it was.
    virtual void require_scratch(int64_t bytes) = 0;
};

struct Resources {
    void * scratch; // all takes share it, so it lasts only until another's step
    int ordinal;    // -1 on the CPU
    void * stream;
    int thread, n_thread; // on the CPU each thread runs a step, and all finish it before the next begins
};

struct Step {
    int position; // it runs where this node would have
    std::function<void(const Resources &)> run;
    // It only queues kernels, which depend on nothing but scratch and the node at `position`, with its operands.
    bool is_replayable = false;
};

// One addition to the counters.
struct Count {
    const char * rule;
    const char * path;
    std::string plan; // a line for the log, or empty
};

struct Take {
    std::vector<Count> counts;
    std::vector<int> positions; // of the nodes that the host leaves out, ascending
    std::vector<Step> steps;
};

struct Refusal {
    const char * rule;
    std::string reason;
};

// What the rules make of a graph, so far.
class Selection {
  public:
    std::vector<Take> takes;
    std::vector<Refusal> refusals;

    void add(Take take);
    bool has_any(const std::vector<int> & positions) const;
    bool has_step_between(int first, int last) const;
    bool is_replayable() const; // all its steps are

  private:
    std::set<int> positions;
};

Selection select(const Nodes & nodes, Target & target);

// These count and log.
void report(const Take & take);
void report(const Refusal & refusal);

} // namespace ssd::rules
