// The hook through which the host hands over each graph. No exception of ours leaves it.

#include "host/executor.h"

#include "graph/rules.h"
#include "graph/signature.h"
#include "host/attach.h"
#include "runtime/counters.h"
#include "runtime/counters_file.h"
#include "runtime/log.h"
#include "runtime/settings.h"

#include <map>
#include <mutex>
#include <utility>

namespace ssd::host {
namespace {

constexpr size_t N_PADDING = 32;                 // nodes; more than the host fuses at once
constexpr std::chrono::seconds REFUSAL_LASTS{1}; // or else each node would pay for an attempt to get scratch
constexpr int RETURNS_FOR_ANCHOR = 2;
constexpr size_t ANCHOR_MARGIN = 64 << 20;
// The host allocates as it computes, and aborts if it cannot. Our kernels' code takes memory too.
constexpr size_t HOST_MARGIN = 128 << 20;

struct Installed {
    std::mutex mutex;
    std::map<Backend, std::unique_ptr<Executor>> executors;
};

Installed & installed() {
    alignas(Installed) static char memory[sizeof(Installed)];
    static Installed & all = *new (memory) Installed;
    return all;
}

Executor * executor_of(Backend backend) {
    const std::lock_guard lock(installed().mutex);
    const auto found = installed().executors.find(backend);
    return found == installed().executors.end() ? nullptr : found->second.get();
}

void report(const Route & route) noexcept try {
    route.selection.report();
    if (!route.stretches.empty()) {
        counters::save_early();
    }
    if (settings().log && !route.stretches.empty() && route.selection.is_replayable()) {
        warn("a graph has %zu steps of ours, in %d runs", route.stretches.size() - 1, route.count_runs());
    }
} catch (const std::exception & error) {
    warn("%s, so the counters miss a graph", error.what());
}

} // namespace

int Executor::compute_hook(Backend backend, Graph * graph) {
    Executor & executor = *executor_of(backend);
    return executor.is_bypassed ? executor.stock.compute(backend, graph) : executor.compute(*graph);
}

int Executor::compute(Graph & graph) {
    if (refused_bytes != INT64_MAX && std::chrono::steady_clock::now() > refused_at + REFUSAL_LASTS) {
        refused_bytes = INT64_MAX;
        routes.clear();
    }
    if (Route * const known = routes.find_by_uid(graph, uid_of(graph))) {
        return follow(graph, known);
    }
    const Nodes nodes = nodes_of(graph);
    const int n_head = is_gpu() && settings().starts_early ? head_size(nodes) : 0;
    Graph head = graph.with_nodes(graph.nodes, n_head);
    Route * const of_head = n_head ? route_for(head, nodes.head(n_head)) : nullptr;
    if (!of_head || of_head->selection.is_replayable()) { // the host can replay it whole, which gains more
        return follow(graph, route_for(graph, nodes));
    }
    Graph rest = graph.with_nodes(graph.nodes + n_head, graph.n_node - n_head);
    const int status = follow(head, of_head);
    if (settings().log) {
        warn("a graph's first %d nodes run while the rules read the other %d", head.n_node, rest.n_node);
    }
    return status == STATUS_SUCCESS ? follow(rest, route_for(rest, nodes_of(rest))) : status;
}

// The counting comes last, when a GPU already has its work.
int Executor::follow(Graph & graph, Route * route) {
    if (!route) {
        return stock.compute(stock.backend, &graph);
    }
    int status = STATUS_FAILED;
    has_begun = false;
    try {
        anchor_if_it_pays(*route);
        status = route->stretches.empty() ? run_as_it_is(graph, *route) : run(graph, *route);
    } catch (const std::exception & error) {
        warn(has_begun ? "a graph failed: %s" : "%s, so the host runs as stock", error.what());
    }
    if (status == STATUS_SUCCESS) {
        report(*route);
        routes.trim();
        return status;
    }
    ++n_failure;
    routes.clear();
    return has_begun ? status : stock.compute(stock.backend, &graph);
}

Route * Executor::route_for(const Graph & graph, const Nodes & nodes) noexcept try {
    Signature signature = is_gpu() ? signature_of(graph) : Signature{};
    Route * route = is_gpu() ? routes.find(graph, signature) : nullptr;
    if (!route && is_gpu()) {
        route = routes.renew(graph, nodes, *this, signature);
        ++(route ? n_renewed : n_read);
        if (settings().log) {
            warn("the rules have read %zu graphs whole, and %zu in part", n_read, n_renewed);
        }
    }
    if (!route) {
        Route read(graph, nodes, select(nodes, *this));
        read.signature = std::move(signature);
        route = &routes.add(graph, std::move(read));
    }
    route->uid = uid_of(graph);
    return route;
} catch (const std::exception & error) {
    warn("%s, so the host runs as stock", error.what());
    return nullptr;
}

int Executor::run(const Graph & graph, Route & route) {
    for (auto stretch = route.stretches.begin();;) {
        if (const int status = stretch->nodes.empty() ? STATUS_SUCCESS : run_part(graph, stretch->nodes);
            status != STATUS_SUCCESS || !stretch->step) {
            return status;
        }
        detour([&](const Resources & resources) { stretch += run_steps(&*stretch, resources) - &*stretch; });
    }
}

// A capture costs as much as several steps gain by it, and takes memory on the card. The host frees it once it has lain
// unused for ten seconds.
void Executor::anchor_if_it_pays(Route & route) {
    if (route.has_anchor || route.n_return < RETURNS_FOR_ANCHOR || !route.selection.is_replayable() ||
        !stock.abi.graphs_have_uid || settings().host_forks_streams) {
        return;
    }
    route.n_return = 0;
    if (has_free_memory(ANCHOR_MARGIN)) {
        route.has_anchor = true;
        route.uncut.clear();
    }
}

bool Executor::has_free_memory(size_t bytes) const {
    size_t free = 0, total = 0;
    stock.abi.ggml.backend_dev_memory(stock.device, &free, &total);
    return free >= bytes + HOST_MARGIN;
}

// With the signature as its uid, the host need not compare every node of a graph that it has built again.
int Executor::run_as_it_is(Graph & graph, Route & route) {
    if (route.has_anchor && route.uncut.empty()) {
        std::vector<Tensor *> nodes(graph.nodes, graph.nodes + graph.n_node);
        routes.anchor(nodes, &route);
        pad(nodes);
        route.uncut = std::move(nodes);
    }
    has_begun = true;
    if (uid_of(graph) == 0 || route.signature.whole == 0) {
        return stock.compute(stock.backend, &graph);
    }
    Graph renamed = route.has_anchor ? for_host(graph, route.uncut) : graph;
    renamed.uid = route.signature.whole;
    return stock.compute(stock.backend, &renamed);
}

void Executor::pad(std::vector<Tensor *> & nodes) {
    static Tensor nothing{};
    nodes.resize(nodes.size() + N_PADDING, &nothing);
}

Graph Executor::for_host(const Graph & graph, std::vector<Tensor *> & padded) {
    return graph.with_nodes(padded.data(), padded.size() - N_PADDING);
}

int Executor::run_part(const Graph & graph, std::vector<Tensor *> nodes) {
    pad(nodes);
    Graph part = for_host(graph, nodes);
    has_begun = true;
    return stock.compute(stock.backend, &part);
}

void Executor::detour(const std::function<void(const Resources &)> & work) {
    Resources resources = follow_host();
    resources.kept = kept_bytes > 0 ? static_cast<char *>(resources.scratch) + scratch_bytes : nullptr;
    has_begun = true;
    try {
        work(resources);
    } catch (const std::exception &) {
        hand_back();
        throw;
    }
    hand_back();
}

const TuningRecord & Executor::record() {
    static const TuningRecord & none = *new TuningRecord;
    if (!own_record) {
        own_record = is_gpu() ? &tuning_record({name(), VERSION, card(), stock.abi.version}, may_be_recorded) : &none;
    }
    return *own_record;
}

void Executor::require_scratch(int64_t bytes, int64_t kept) {
    bytes = std::max(bytes, scratch_bytes);
    kept = std::max(kept, kept_bytes);
    const int64_t total = bytes + kept;
    if (total == scratch_bytes + kept_bytes) {
        return;
    }
    if (total < refused_bytes) {
        if (grow_scratch(total)) {
            scratch_bytes = bytes;
            kept_bytes = kept;
            return counters::scratch(total);
        }
        refused_bytes = total;
        refused_at = std::chrono::steady_clock::now();
    }
    throw Error(GGML_SSD_UNAVAILABLE, "there is no memory for scratch");
}

void Executor::install(std::unique_ptr<Executor> executor) {
    const Stock stock = executor->stock;
    executor->stock_free = stock.abi.backend_free.in(stock.backend);
    const bool may_arrange = executor->is_gpu() && stock.abi.can_optimize(stock.backend, stock.device);
    const std::lock_guard lock(installed().mutex);
    Executor & own = *(installed().executors[stock.backend] = std::move(executor));
    if (may_arrange) {
        own.stock_optimize = std::exchange(stock.abi.backend_optimize.in(stock.backend), optimize_hook);
    }
    stock.abi.backend_compute.in(stock.backend) = compute_hook;
    stock.abi.backend_free.in(stock.backend) = free_hook;
}

// The scheduler calls this before it allocates a graph. Older hosts pass no `parameters`.
void Executor::optimize_hook(Backend backend, Graph * graph, void * parameters) {
    Executor & executor = *executor_of(backend);
    try {
        if (executor.arranges) {
            arrange(*graph, executor.nodes_of(*graph), executor);
        }
    } catch (const std::exception &) {
        executor.arranges = false; // for good, as graphs must be alike. The rules meet the same error, and report it.
    }
    if (executor.stock_optimize) {
        executor.stock_optimize(backend, graph, parameters);
    }
}

void Executor::free_hook(Backend backend) {
    std::unique_lock lock(installed().mutex);
    auto entry = installed().executors.extract(backend);
    lock.unlock();
    const auto stock_free = entry.mapped()->stock_free;
    entry.mapped().reset();
    stock_free(backend);
}

void Executor::bypass(Backend backend, bool is_stock) {
    if (Executor * executor = executor_of(backend)) {
        executor->is_bypassed = is_stock;
    }
}

} // namespace ssd::host
