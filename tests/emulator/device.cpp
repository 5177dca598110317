// The emulated card, as the library sees it.

#include "runtime/cuda/launching.h"
#include "runtime/gpu.h"
#include "runtime/tickets.h"

#include <cstring>

namespace ssd::cuda {
namespace {

int count_processors() {
    const char * const given = std::getenv("EMULATE_PROCESSORS");
    return given ? std::atoi(given) : 8;
}

class EmulatedQueue : public Queue {
  public:
    int ordinal() const override { return 0; }
    const std::string & device_name() const override { return name; }
    void * stream() const override { return nullptr; }
    void * scratch() const override { return memory.get(); }
    unsigned * ticket() const override { return tickets; }
    mutable unsigned tickets[ALL_TICKETS] = {};
    void wait_for(void *) override {}
    void record(void *) override {}

    void copy(void * to, const void * from, int64_t bytes) override {
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, nullptr);
    }

    std::shared_ptr<void> allocate(int64_t bytes) override {
        return {std::memset(std::aligned_alloc(256, round_up(bytes, 256)), 0xff, bytes), std::free};
    }

    void transfer(void * to, const void * from, int64_t bytes) override { std::memcpy(to, from, bytes); }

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

// Device 1 is a consumer card, with less shared memory and no TMA. So is device 0 under EMULATE_CONSUMER_CARD.
Card device_facts(int ordinal) {
    if (ordinal != 0 && ordinal != 1) {
        throw Error(GGML_SSD_UNAVAILABLE, format("there is no CUDA device %d among 2", ordinal));
    }
    const bool is_hopper = ordinal == 0 && !std::getenv("EMULATE_CONSUMER_CARD");
    return ggml_ssd_device{is_hopper ? 90 : 89, count_processors(), is_hopper ? emulator::SHARED_BYTES : 99 * 1024};
}

const void * upload(const void * table, int64_t bytes, int) { return std::memcpy(new char[bytes], table, bytes); }
void allow_shared_memory(const void *, bool) {}
std::unique_ptr<Queue> Queue::on_current_device() { return std::make_unique<EmulatedQueue>(); }

} // namespace ssd::cuda
