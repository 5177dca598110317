// On a GPU the steps run on a stream of our own, which the host's events order against its stream. A prefill is cut at
// each step. In a decode a cut costs more than most steps gain, so there the steps are queued from waypoints.

#include "common/counters.h"
#include "common/error.h"
#include "common/log.h"
#include "cuda/cuda.h"
#include "host/waypoints.h"

#include <optional>
#include <string_view>
#include <utility>

namespace ssd::host {
namespace {

template <class T> size_t mix(size_t hash, const T & value) {
    return hash * 0x9e3779b97f4a7c15 +
           std::hash<std::string_view>()({reinterpret_cast<const char *>(&value), sizeof value});
}

size_t signature_of(const Tensor & node, const void * scratch) {
    size_t hash = mix(mix(0, scratch), node);
    for (const Tensor * source : node.src) {
        hash = source ? mix(hash, *source) : hash;
    }
    return hash;
}

class CudaExecutor : public Executor {
  public:
    explicit CudaExecutor(const Stock & stock)
        : Executor(stock), ggml(stock.abi.ggml), host_done(nullptr, ggml.backend_event_free),
          step_done(nullptr, ggml.backend_event_free) {}

    ggml_ssd_device facts() override { return cuda::device_facts(ordinal()); }
    bool is_gpu() const override { return true; }
    const std::string & name() override { return started_queue().device_name(); }
    int ordinal() override { return started_queue().ordinal(); }

  private:
    using OwnedEvent = std::unique_ptr<Event, void (*)(Event *)>;

    // Nothing is asked of CUDA until there is a node to take.
    cuda::Queue & started_queue() {
        if (!queue) {
            // Making an event also makes the backend's card the current device.
            for (OwnedEvent * event : {&host_done, &step_done}) {
                event->reset(ggml.backend_event_new(stock.device));
                if (!*event || (*event)->device != stock.device) {
                    throw Error(GGML_SSD_UNAVAILABLE, "the host's CUDA backend has no events of the known layout");
                }
            }
            queue = cuda::Queue::on_current_device();
        }
        return *queue;
    }

    bool grow_scratch(int64_t bytes) override { return started_queue().grow_scratch(bytes); }

    void follow_host() {
        ggml.backend_event_record(host_done.get(), stock.backend);
        queue->wait_for(host_done->cuda_event);
    }

    void hand_back() {
        queue->record(step_done->cuda_event);
        ggml.backend_event_wait(stock.backend, step_done.get());
    }

    // It hands back after a failure too, as the host cannot end a capture that our stream has not rejoined.
    template <class Work> void detour(Work work) {
        follow_host();
        try {
            work();
        } catch (const std::exception &) {
            hand_back();
            throw;
        }
        hand_back();
    }

    void run_step(const rules::Step & step) { step.run({queue->scratch(), queue->ordinal(), queue->stream(), 0, 1}); }

    bool has_waypoints() override {
        if (!std::exchange(has_tried_waypoints, true)) {
            started_queue();
            try {
                waypoints.emplace(
                    stock, [&](float * to, const float * from) { detour([&] { queue->copy(to, from, sizeof *to); }); });
            } catch (const Error & error) {
                warn(format("%s, so decode graphs are cut, which is slower", error.what()));
            }
        }
        return waypoints.has_value();
    }

    int run(const Graph & graph, Route & route) override {
        return route.selection.is_replayable() && has_waypoints() ? run_uncut(graph, route.stretches)
                                                                  : run_cut(graph, route.stretches);
    }

    int run_uncut(const Graph & graph, const std::vector<Stretch> & stretches) {
        std::vector<Tensor *> nodes;
        nodes.reserve(graph.n_node);
        size_t n_step = 0, of_all = 0;
        for (const Stretch & stretch : stretches) {
            nodes.insert(nodes.end(), stretch.nodes.begin(), stretch.nodes.end());
            if (stretch.step) {
                const size_t signature = signature_of(*graph.nodes[stretch.step->position], queue->scratch());
                nodes.push_back(waypoints->node(n_step++, signature));
                of_all = mix(of_all, signature);
            }
        }
        Graph rewritten = graph.with_nodes(nodes.data(), nodes.size());
        // A uid spares the host from comparing every node on every token.
        if (stock.abi.graphs_have_uid && graph.uid != 0) {
            rewritten.uid = mix(of_all, graph.uid);
        }
        counters::uncut_graph();
        return waypoints->compute(rewritten, n_step, [&](size_t i) { detour([&] { run_step(*stretches[i].step); }); });
    }

    int run_cut(const Graph & graph, std::vector<Stretch> & stretches) {
        bool on_our_stream = false;
        for (Stretch & stretch : stretches) {
            if (on_our_stream && (!stretch.nodes.empty() || !stretch.step)) {
                hand_back();
                on_our_stream = false;
            }
            if (!stretch.nodes.empty()) {
                Graph part = graph.with_nodes(stretch.nodes.data(), stretch.nodes.size());
                if (const int status = stock.compute(stock.backend, &part); status != STATUS_SUCCESS) {
                    return status;
                }
            }
            if (stretch.step) {
                if (!std::exchange(on_our_stream, true)) {
                    follow_host();
                }
                run_step(*stretch.step);
            }
        }
        return STATUS_SUCCESS;
    }

    const Functions & ggml;
    OwnedEvent host_done, step_done;
    std::unique_ptr<cuda::Queue> queue;
    std::optional<Waypoints> waypoints;
    bool has_tried_waypoints = false;
};

} // namespace

std::unique_ptr<Executor> Executor::for_cuda(const Stock & stock) { return std::make_unique<CudaExecutor>(stock); }

} // namespace ssd::host
