#include "uploads/bus.h"

#include "runtime/cuda/launching.h"

namespace ssd::uploads::bus {
namespace {

using cuda::check;
using cuda::OnDevice;

// The last owner may be a thread that has never used this card. A failure must not linger for the next launch to find.
template <class Handle> Owned owned(int ordinal, Handle handle, cudaError_t (*release)(Handle)) {
    return {handle, [=](Handle own) {
                try {
                    const OnDevice device(ordinal);
                    check(release(own), "releasing");
                } catch (const std::exception &) {
                    // CUDA is shutting down, or has failed for the host too.
                }
            }};
}

cudaStream_t as_stream(void * stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(void * event) { return static_cast<cudaEvent_t>(event); }

} // namespace

int current_ordinal() { return cuda::current_device(); }
void make_current(int ordinal) { check(cudaSetDevice(ordinal), "selecting the device"); }

int64_t free_bytes(int ordinal) {
    const OnDevice device(ordinal);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the card's free memory");
    return free;
}

Owned card_memory(int ordinal, int64_t bytes) {
    const OnDevice device(ordinal);
    void * memory = nullptr;
    check(cudaMalloc(&memory, bytes), "allocating on the card");
    return owned(ordinal, memory, cudaFree);
}

Owned pinned_memory(int ordinal, int64_t bytes) {
    const OnDevice device(ordinal);
    void * memory = nullptr;
    check(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault), "allocating pinned memory");
    return owned(ordinal, memory, cudaFreeHost);
}

Owned new_stream(int ordinal) {
    const OnDevice device(ordinal);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    return owned(ordinal, stream, cudaStreamDestroy);
}

Owned new_event(int ordinal) {
    const OnDevice device(ordinal);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
    return owned(ordinal, event, cudaEventDestroy);
}

Owned pin_read_only(int ordinal, const void * data, int64_t bytes) {
    const OnDevice device(ordinal);
    void * const start = const_cast<void *>(data);
    check(cudaHostRegister(start, bytes, cudaHostRegisterReadOnly | cudaHostRegisterPortable), "pinning");
    return owned(ordinal, start, cudaHostUnregister);
}

bool is_pinned(int ordinal, const void * data) {
    const OnDevice device(ordinal);
    cudaPointerAttributes facts{};
    check(cudaPointerGetAttributes(&facts, data), "asking whether memory is pinned");
    return facts.type == cudaMemoryTypeHost;
}

void copy(void * to, const void * from, int64_t bytes, void * stream) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "queueing a copy");
}

void record(void * event, void * stream) {
    check(cudaEventRecord(as_event(event), as_stream(stream)), "recording an event");
}

void follow(void * event, void * stream) {
    check(cudaStreamWaitEvent(as_stream(stream), as_event(event)), "ordering a stream");
}

void finish_event(void * event) { check(cudaEventSynchronize(as_event(event)), "waiting for a copy"); }
void finish_stream(void * stream) { check(cudaStreamSynchronize(as_stream(stream)), "waiting for a stream"); }

} // namespace ssd::uploads::bus
