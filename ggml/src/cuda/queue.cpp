#include "cuda/cuda.h"
#include "cuda/launching.h"

namespace ssd::cuda {
namespace {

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
    void * scratch() const override { return memory; }

    bool reserve(int64_t bytes) override {
        if (bytes <= capacity) {
            return true;
        }
        const OnDevice current(device);
        check(cudaStreamSynchronize(own_stream), "waiting for earlier work");
        cudaFree(memory);
        if (cudaMalloc(&memory, bytes) != cudaSuccess) {
            cudaGetLastError();
            memory = nullptr;
        }
        capacity = memory ? bytes : 0;
        return memory != nullptr;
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
    void * memory = nullptr;
    int64_t capacity = 0;
};

} // namespace

std::unique_ptr<Queue> Queue::on_current_device() { return std::make_unique<DeviceQueue>(current_device()); }

} // namespace ssd::cuda
