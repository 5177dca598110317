// Runs the graphs of one of the host's backends, with our steps in place of the nodes that the rules take.

#pragma once

#include "graph/target.h"
#include "host/abi.h"
#include "host/routes.h"
#include "runtime/settings.h"

#include <chrono>
#include <memory>

namespace ssd::host {

// A backend as the host made it.
struct Stock {
    const Abi & abi;
    Device device;
    Backend backend;
    int (*compute)(Backend, Graph *);
};

class Executor : public Target {
  public:
    static std::unique_ptr<Executor> for_cpu(const Stock & stock);
    static std::unique_ptr<Executor> for_cuda(const Stock & stock);
    // Reads each graph for the card that GGML_SSD_EXPLAIN describes, and computes nothing.
    static std::unique_ptr<Executor> for_described_card(const Stock & stock);

    // From now on the backend's graphs come to `executor`, which lives until the backend is freed.
    static void install(std::unique_ptr<Executor> executor);
    // With `is_stock`, the backend's graphs go straight to the host. Backends that have no executor always do.
    static void bypass(Backend backend, bool is_stock);

  protected:
    explicit Executor(const Stock & stock) : stock(stock) {}

    // All that the hook does with a graph.
    virtual int compute(Graph & graph);

    // Leaves scratch as it was if it fails. Its contents are not kept.
    virtual bool grow_scratch(int64_t bytes) = 0;

    // Returns the host's kind of status, as all below do. By default the graph is cut at each step.
    virtual int run(const Graph & graph, Route & route);

    // What a cut needs: the two halves of a hand-off between the host's work and ours, and the host's part.
    virtual Resources follow_host() { return {}; }
    virtual void hand_back() {}
    virtual int run_part(const Graph & graph, std::vector<Tensor *> nodes);

    // The host's CUDA backend reads past the last node where that ends a router. So this appends some that belong to no
    // graph and match nothing, and for_host() gives `graph` with the others in place of its own.
    static void pad(std::vector<Tensor *> & nodes);
    static Graph for_host(const Graph & graph, std::vector<Tensor *> & padded);

    // Runs `work` between the two, and hands back after a failure too: the host must not overtake what has been queued,
    // and cannot end a capture that our stream has not rejoined.
    void detour(const std::function<void(const Resources &)> & work);

    // Beyond a margin for the host, which is asked: under unified memory, CUDA leaves out all that the system could
    // reclaim.
    bool has_free_memory(size_t bytes) const;

    Nodes nodes_of(const Graph & graph) const { return {graph, stock.abi.words, stock.abi.ggml.nbytes}; }

    int64_t scratch_size() const { return scratch_bytes; } // without the kept part, which follows it

    const Stock stock;
    bool has_begun = false; // some of the present graph has been queued, so the host can no longer run it all
    size_t n_failure = 0;
    Routes routes;

  private:
    static int compute_hook(Backend backend, Graph * graph);
    static void free_hook(Backend backend);
    static void optimize_hook(Backend backend, Graph * graph, void * parameters);

    int follow(Graph & graph, Route * route); // with no route the host has it all
    void anchor_if_it_pays(Route & route);
    int run_as_it_is(Graph & graph, Route & route);
    Route * route_for(const Graph & graph, const Nodes & nodes) noexcept; // NULL if reading it failed
    uint64_t uid_of(const Graph & graph) const { return stock.abi.graphs_have_uid ? graph.uid : 0; }
    const TuningRecord & record() final;
    std::string_view trial_engine() const final { return own_trial_engine; }
    void require_scratch(int64_t bytes, int64_t kept) final;

    void (*stock_free)(Backend) = nullptr;
    void (*stock_optimize)(Backend, Graph *, void *) = nullptr; // a backend may have none
    bool arranges = true;
    const TuningRecord * own_record = nullptr;
    const std::string own_trial_engine = variable("GGML_SSD_TRIAL_ENGINE");
    bool is_bypassed = false;
    size_t n_read = 0, n_renewed = 0;          // graphs, for the log
    int64_t scratch_bytes = 0, kept_bytes = 0; // the kept part comes last
    int64_t refused_bytes = INT64_MAX;
    std::chrono::steady_clock::time_point refused_at;
};

} // namespace ssd::host
