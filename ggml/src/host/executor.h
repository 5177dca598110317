// Runs the graphs of one of the host's backends, with our steps in place of the nodes that the rules take.

#pragma once

#include "host/abi.h"
#include "rules/rules.h"

#include <map>
#include <memory>

namespace ssd::host {

// A backend as the host made it.
struct Stock {
    const Abi & abi;
    Device device;
    Backend backend;
    int (*compute)(Backend, Graph *);
};

class Executor : public rules::Target {
  public:
    static std::unique_ptr<Executor> for_cpu(const Stock & stock);
    static std::unique_ptr<Executor> for_cuda(const Stock & stock);

    // Returns the host's kind of status.
    int compute(Graph & graph);

  protected:
    // The nodes that stay with the host, then a step of ours unless the graph has ended.
    struct Stretch {
        std::vector<Tensor *> nodes;
        const rules::Step * step;
    };

    struct Route {
        uint64_t uid = 0; // of the graph, if the route may serve it again
        rules::Selection selection;
        std::vector<Stretch> stretches; // none if the host has it all
    };

    explicit Executor(const Stock & stock) : stock(stock) {}

    // Leaves scratch as it was if it fails. Its contents are not kept.
    virtual bool grow_scratch(int64_t bytes) = 0;
    virtual int run(const Graph & graph, Route & route) = 0;

    const Stock stock;

  private:
    void require_scratch(int64_t bytes) final;
    Route find_route(const Graph & graph);
    int follow(Route & route, Graph & graph);
    static std::vector<Stretch> cut(const Graph & graph, const rules::Nodes & nodes,
                                    const std::vector<rules::Take> & takes);

    int64_t scratch_bytes = 0, refused_bytes = INT64_MAX;
    std::map<const Tensor *, Route> routes; // by first node
};

} // namespace ssd::host
