// The emulated card, as the library sees it. In a host, the CPU device poses as that card.

#include "cuda/cuda.h"
#include "cuda/launching.h"
#include "host/executor.h"

#include <cstdlib>
#include <cstring>

namespace ssd::cuda {
namespace {

constexpr int SM_COUNT = 8;

class EmulatedQueue : public Queue {
  public:
    int ordinal() const override { return 0; }
    const std::string & device_name() const override { return name; }
    void * stream() const override { return nullptr; }
    void * scratch() const override { return memory.get(); }
    void wait_for(void *) override {}
    void record(void *) override {}

    bool grow_scratch(int64_t bytes) override {
        memory.reset(new char[bytes]);
        std::memset(memory.get(), 0xff, bytes);
        return true;
    }

  private:
    const std::string name = "Emulated GPU";
    std::unique_ptr<char[]> memory;
};

} // namespace

// Device 1 has the shared memory of a consumer card.
ggml_ssd_device device_facts(int ordinal) {
    if (ordinal != 0 && ordinal != 1) {
        throw Error(GGML_SSD_UNAVAILABLE, format("there is no CUDA device %d among 2", ordinal));
    }
    return ordinal == 0 ? ggml_ssd_device{90, SM_COUNT, emulator::SHARED_BYTES}
                        : ggml_ssd_device{89, SM_COUNT, 99 * 1024};
}

void allow_shared_memory(const void *) {}
std::unique_ptr<Queue> Queue::on_current_device() { return std::make_unique<EmulatedQueue>(); }

} // namespace ssd::cuda

namespace ssd::host {

// The CPU backend has no events, and as all its work is synchronous, it needs none.
std::unique_ptr<Executor> Executor::for_cpu(const Stock & stock) {
    static const Abi abi = [&] {
        Abi changed = stock.abi;
        changed.ggml.backend_event_new = [](Device device) { return new Event{device, nullptr}; };
        changed.ggml.backend_event_free = [](Event * event) { delete event; };
        changed.ggml.backend_event_record = [](Event *, Backend) {};
        changed.ggml.backend_event_wait = [](Backend, Event *) {};
        return changed;
    }();
    return for_cuda({abi, stock.device, stock.backend, stock.compute});
}

} // namespace ssd::host
