// What the core asks of CUDA. Like each op's kernels.h, it needs no CUDA header, and a build without CUDA has an
// absent.cpp behind it. Each function throws an Error when it fails.

#pragma once

#include "runtime/card.h"
#include "runtime/error.h"

#include <memory>
#include <string>

namespace ssd::cuda {

// Where the code that the card will run is older than Hopper's, the compute capability is the code's, and the shared
// memory no more than the cards that it is for have.
Card device_facts(int ordinal);

// Has CUDA load the kernels now, and not at their first use. That takes tens of milliseconds.
void load_kernels(int ordinal);

// Why no card can be used, or nothing.
std::string problem();

// The "cuda" member of ggml_ssd_describe().
std::string describe();

// Copies a table to new memory on the device, which is never freed.
const void * upload(const void * table, int64_t bytes, int ordinal);

constexpr const char * NO_CUDA = "this build of ggml-ssd has no CUDA";

// For each absent.cpp.
[[noreturn]] inline void refuse_without_cuda() { throw Error(GGML_SSD_UNAVAILABLE, NO_CUDA); }

// A stream with scratch of its own.
class Queue {
  public:
    static std::unique_ptr<Queue> on_current_device();
    virtual ~Queue() = default;

    virtual int ordinal() const = 0;
    virtual const std::string & device_name() const = 0;
    virtual void * stream() const = 0;
    virtual void * scratch() const = 0;
    virtual unsigned * ticket() const = 0;        // see graph::Resources; there is one once there is scratch
    virtual bool grow_scratch(int64_t bytes) = 0; // leaves it as it was if it fails

    virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;
    virtual void copy(void * to, const void * from, int64_t bytes) = 0;     // within the device
    virtual void transfer(void * to, const void * from, int64_t bytes) = 0; // to or from it; this waits for the stream

    // `event` is a cudaEvent_t.
    virtual void wait_for(void * event) = 0;
    virtual void record(void * event) = 0;
};

} // namespace ssd::cuda
