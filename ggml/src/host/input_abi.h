// What staging the inputs needs of the host beyond abi.h. A host that lacks any of it copies its inputs itself.

#pragma once

#include "host/upload_abi.h"

namespace ssd::host {

#define SSD_INPUT_FUNCTIONS(X)                                                                                         \
    X(backend_event_synchronize, void, Event *)                                                                        \
    X(backend_name, const char *, Backend)                                                                             \
    X(backend_buffer_get_alignment, size_t, Buffer)                                                                    \
    X(backend_tensor_copy, void, const Tensor *, Tensor *)

struct InputAbi : UploadAbi {
#define SSD_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__);
    SSD_INPUT_FUNCTIONS(SSD_DECLARE)
#undef SSD_DECLARE

    Slot<void(Backend)> backend_finish;
    Slot<void(Buffer, Tensor *, const void *, size_t, size_t)> buffer_set;
    int n_buffer_slot; // a buffer begins with its functions
};

// Throws an Error that says which check failed.
InputAbi check_inputs(const Abi & abi);

} // namespace ssd::host
