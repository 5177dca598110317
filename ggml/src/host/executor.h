// Runs the graphs of one of the host's backends, with our steps in place of the nodes that the rules take.

#pragma once

#include "host/abi.h"
#include "rules/rules.h"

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

    explicit Executor(const Stock & stock) : stock(stock) {}

    // Leaves scratch as it was if it fails. Its contents are not kept.
    virtual bool grow_scratch(int64_t bytes) = 0;
    virtual int run(const Graph & graph, std::vector<Stretch> & stretches) = 0;

    const Stock stock;

  private:
    void require_scratch(int64_t bytes) final;
    static std::vector<Stretch> cut(const Graph & graph, const rules::Nodes & nodes,
                                    const std::vector<rules::Take> & takes);

    int64_t scratch_bytes = 0, refused_bytes = INT64_MAX;
};

} // namespace ssd::host
