// On a GPU the graph is cut at each step. The steps run on a stream of our own, which the host's events order against
// its stream.

#include "common/error.h"
#include "cuda/cuda.h"
#include "host/executor.h"

namespace ssd::host {
namespace {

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

    int run(const Graph & graph, std::vector<Stretch> & stretches) override {
        bool on_our_stream = false;
        for (Stretch & stretch : stretches) {
            if (on_our_stream && (!stretch.nodes.empty() || !stretch.step)) {
                queue->record(step_done->cuda_event);
                ggml.backend_event_wait(stock.backend, step_done.get());
                on_our_stream = false;
            }
            if (!stretch.nodes.empty()) {
                Graph part = graph.with_nodes(stretch.nodes.data(), stretch.nodes.size());
                if (const int status = stock.compute(stock.backend, &part); status != STATUS_SUCCESS) {
                    return status;
                }
            }
            if (stretch.step) {
                if (!on_our_stream) {
                    ggml.backend_event_record(host_done.get(), stock.backend);
                    queue->wait_for(host_done->cuda_event);
                    on_our_stream = true;
                }
                stretch.step->run({queue->scratch(), queue->ordinal(), queue->stream(), 0, 1});
            }
        }
        return STATUS_SUCCESS;
    }

    const Functions & ggml;
    OwnedEvent host_done, step_done;
    std::unique_ptr<cuda::Queue> queue;
};

} // namespace

std::unique_ptr<Executor> Executor::for_cuda(const Stock & stock) { return std::make_unique<CudaExecutor>(stock); }

} // namespace ssd::host
