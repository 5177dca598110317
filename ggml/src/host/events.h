// The host's events, with which our streams are ordered against its own.

#pragma once

#include "host/abi.h"
#include "runtime/error.h"

#include <memory>

namespace ssd::host {

using OwnedEvent = std::unique_ptr<Event, void (*)(Event *)>;

// Making an event also makes the device's card the current one.
inline OwnedEvent new_event(const Abi & abi, Device device) {
    OwnedEvent event(abi.ggml.backend_event_new(device), abi.ggml.backend_event_free);
    if (!event) {
        throw Error(
            GGML_SSD_UNAVAILABLE,
            "llama.cpp was built with GGML_CUDA_NO_PEER_COPY, and has no events with which to order our stream");
    }
    if (event->device != device) {
        throw Error(GGML_SSD_UNAVAILABLE, "the host's CUDA events have an unknown layout");
    }
    return event;
}

} // namespace ssd::host
