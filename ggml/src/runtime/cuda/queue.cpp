#include "runtime/chain.h"
#include "runtime/cuda/launching.h"
#include "runtime/gpu.h"
#include "runtime/scratch.h"
#include "runtime/tickets.h"

#include <utility>

namespace ssd::cuda {
namespace {

constexpr int TICKET_BYTES = round_up(ALL_TICKETS * int(sizeof(unsigned)), SCRATCH_ALIGNMENT); // before scratch

class DeviceQueue : public Queue {
  public:
    explicit DeviceQueue(int ordinal) : device(ordinal) {
        cudaDeviceProp card{};
        check(cudaGetDeviceProperties(&card, ordinal), "reading a device's properties");
        name = card.name;
        check(cudaStreamCreateWithFlags(&own_stream, cudaStreamNonBlocking), "making a stream");
    }

    ~DeviceQueue() override {
        cudaStreamSynchronize(own_stream);
        cudaStreamDestroy(own_stream);
        cudaFree(memory);
    }

    int ordinal() const override { return device; }
    const std::string & device_name() const override { return name; }
    void * stream() const override { return own_stream; }
    void * scratch() const override { return memory ? memory + TICKET_BYTES : nullptr; }
    unsigned * ticket() const override { return reinterpret_cast<unsigned *>(memory); }

    bool grow_scratch(int64_t bytes) override {
        const OnDevice current(device);
        char * larger = nullptr;
        if (cudaMalloc(&larger, TICKET_BYTES + bytes) != cudaSuccess ||
            cudaMemsetAsync(larger, 0, TICKET_BYTES, own_stream) != cudaSuccess) {
            cudaFree(larger);
            cudaGetLastError();
            return false;
        }
        cudaStreamSynchronize(own_stream);
        cudaFree(std::exchange(memory, larger));
        return true;
    }

    void copy(void * to, const void * from, int64_t bytes) override {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, own_stream), "queueing a copy");
    }

    std::shared_ptr<void> allocate(int64_t bytes) override {
        const OnDevice current(device);
        void * allocation = nullptr;
        check(cudaMalloc(&allocation, bytes), "making room for a self-check", GGML_SSD_UNAVAILABLE);
        return {allocation, cudaFree};
    }

    void transfer(void * to, const void * from, int64_t bytes) override {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, own_stream), "copying to or from the card");
        check(cudaStreamSynchronize(own_stream), "copying to or from the card");
    }

    void wait_for(void * event) override {
        check(cudaStreamWaitEvent(own_stream, static_cast<cudaEvent_t>(event)), "waiting for the host's stream");
    }

    void record(void * event) override {
        check(cudaEventRecord(static_cast<cudaEvent_t>(event), own_stream), "recording an event");
    }

  private:
    int device;
    std::string name;
    cudaStream_t own_stream = nullptr;
    char * memory = nullptr;
};

} // namespace

const void * upload(const void * table, int64_t bytes, int ordinal) {
    const OnDevice device(ordinal);
    void * copy = nullptr;
    check(cudaMalloc(&copy, bytes), "making room for a table", GGML_SSD_UNAVAILABLE);
    check(cudaMemcpyAsync(copy, table, bytes, cudaMemcpyHostToDevice, cudaStreamPerThread), "copying a table");
    check(cudaStreamSynchronize(cudaStreamPerThread), "copying a table");
    return copy;
}

std::unique_ptr<Queue> Queue::on_current_device() { return std::make_unique<DeviceQueue>(current_device()); }

} // namespace ssd::cuda
