// On a GPU the steps run on a stream of our own, which the host's events order against its stream. A prefill is cut at
// each step. In a decode a cut costs more than most steps gain, so there the steps are queued from waypoints.

#include "graph/rule.h"
#include "graph/signature.h"
#include "host/events.h"
#include "host/prover.h"
#include "host/waypoints.h"
#include "runtime/counters.h"
#include "runtime/gpu.h"
#include "runtime/log.h"
#include "uploads/uploader.h"

#include <future>
#include <optional>
#include <utility>

namespace ssd::host {
namespace {

// The host captures each part that it has seen twice, and CUDA may then wait for all that is queued. A prompt's short
// parts gain nothing by a replay. They all have one anchor, so the host takes each for a change to the last.
constexpr size_t MOST_UNCAPTURED_NODES = 64;

// A host from before graphs had uids may stop capturing for good once it has been given four changed graphs in a row,
// as the parts of one prefill are. It overlooks a graph that adds more than one row, so each part gets such a node.
struct BatchMark {
    explicit BatchMark(const Stock & stock)
        : memory(stock.abi, stock.device, 2), operand(memory.leaf(0, 1, 2)), sum(operand) {
        memory.connect(sum, stock.abi.words.add, operand, operand);
    }

    SmallTensors memory;
    Tensor operand, sum;
};

class CudaExecutor : public Executor {
  public:
    explicit CudaExecutor(const Stock & stock)
        : Executor(stock), ggml(stock.abi.ggml), host_done(nullptr, ggml.backend_event_free),
          step_done(nullptr, ggml.backend_event_free) {
        // The host is still setting up its context. Whatever fails here fails again when a rule asks, which reports it.
        attempt([&] { return (loading = std::async(std::launch::async, cuda::load_kernels, ordinal())).valid(); });
    }

    Card card() override { return cuda::device_facts(ordinal()); }
    bool is_gpu() const override { return true; }
    const std::string & name() override { return started_queue().device_name(); }
    int ordinal() override { return started_queue().ordinal(); }

  private:
    cuda::Queue & started_queue() {
        if (!queue) {
            host_done = new_event(stock.abi, stock.device);
            step_done = new_event(stock.abi, stock.device);
            if (!stock.abi.graphs_have_uid) {
                batch_mark.emplace(stock);
            }
            queue = cuda::Queue::on_current_device();
        }
        return *queue;
    }

    bool grow_scratch(int64_t bytes) override {
        uploads::make_room(bytes);
        if (!has_free_memory(bytes)) {
            warn("the card is too full: raise llama.cpp's --fit-target to what `ggml-ssd doctor -m MODEL` says");
            return false;
        }
        return started_queue().grow_scratch(bytes);
    }

    Resources follow_host() override {
        ggml.backend_event_record(host_done.get(), stock.backend);
        queue->wait_for(host_done->cuda_event);
        return {queue->scratch(), queue->ticket(), queue->ordinal(), queue->stream(), 0, 1};
    }

    void hand_back() override {
        queue->record(step_done->cuda_event);
        ggml.backend_event_wait(stock.backend, step_done.get());
    }

    int run_part(const Graph & graph, std::vector<Tensor *> nodes) override {
        if (batch_mark) {
            nodes.push_back(&batch_mark->sum);
        } else if (is_prompt && nodes.size() <= MOST_UNCAPTURED_NODES) {
            routes.anchor(nodes, this);
        }
        return Executor::run_part(graph, std::move(nodes));
    }

    Prover prover() { return {stock.abi, stock.device, stock.backend, &started_queue()}; }

    void run_proof(const Kernel & kernel, const Prover::Run & run) override { prover().prove(kernel, run); }

    void prove_layout(const Tensor & weights) override {
        prover().prove_layout(weights, [&](Graph & graph) {
            const bool had_begun = has_begun; // the trial is no part of a graph
            const int status = run_part(graph, {graph.nodes[0]});
            has_begun = had_begun;
            return status;
        });
    }

    bool has_waypoints() override {
        if (!std::exchange(has_tried_waypoints, true)) {
            started_queue();
            const bool had_begun = has_begun; // the trial is no part of a graph
            try {
                waypoints.emplace(stock, [&](float * to, const float * from) {
                    detour([&](const Resources &) { queue->copy(to, from, sizeof *to); });
                });
            } catch (const Error & error) {
                warn("%s, so decode graphs are cut, which is slower", error.what());
            }
            has_begun = had_begun;
        }
        return waypoints.has_value();
    }

    int run(const Graph & graph, Route & route) override {
        is_prompt = !route.selection.is_replayable();
        return !is_prompt && has_waypoints() ? run_uncut(graph, route) : Executor::run(graph, route);
    }

    void place_waypoints(const Graph & graph, Route & route) {
        std::vector<Tensor *> nodes;
        std::vector<const Stretch *> runs;
        if (route.has_anchor) {
            routes.anchor(nodes, &route);
        } else if (route.stretches.front().nodes.empty()) { // it would begin with a waypoint, which all graphs share
            routes.anchor(nodes, graph.nodes[0]);
        }
        for (const Stretch & stretch : route.stretches) {
            nodes.insert(nodes.end(), stretch.nodes.begin(), stretch.nodes.end());
            if (stretch.step && (runs.empty() || !stretch.nodes.empty())) {
                nodes.push_back(waypoints->node(runs.size()));
                runs.push_back(&stretch);
            }
        }
        pad(nodes);
        route.uncut = std::move(nodes);
        route.runs = std::move(runs);
    }

    // What the host captured while a step failed lacks that step. So a failure changes the signature.
    int run_uncut(const Graph & graph, Route & route) {
        if (route.uncut.empty()) {
            place_waypoints(graph, route);
        }
        const uint64_t signature =
            mix(route.signature.whole, mix(n_failure, uintptr_t(queue->scratch()) + scratch_size()));
        Graph rewritten = for_host(graph, route.uncut);
        // A uid spares the host from comparing every node on every token.
        rewritten.uid = stock.abi.graphs_have_uid ? signature : 0;
        counters::uncut_graph();
        const Waypoints::Visit visit = [&](size_t i) {
            detour([&](const Resources & resources) { run_steps(route.runs[i], resources); });
        };
        has_begun = true;
        return waypoints->compute(rewritten, route.runs.size(), signature, visit);
    }

    const Functions & ggml;
    OwnedEvent host_done, step_done;
    std::optional<BatchMark> batch_mark;
    std::unique_ptr<cuda::Queue> queue;
    std::optional<Waypoints> waypoints;
    bool has_tried_waypoints = false;
    bool is_prompt = false; // the graph that runs
    std::future<void> loading;
};

} // namespace

std::unique_ptr<Executor> Executor::for_cuda(const Stock & stock) { return std::make_unique<CudaExecutor>(stock); }

} // namespace ssd::host
