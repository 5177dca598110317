// What uploads need of the host beyond abi.h. A host that lacks any of it keeps its uploads, and nothing else changes.

#pragma once

#include "host/abi.h"

namespace ssd::host {

#define SSD_UPLOAD_FUNCTIONS(X)                                                                                        \
    X(backend_dev_offload_op, bool, Device, const Tensor *)                                                            \
    X(backend_tensor_set_async, void, Backend, Tensor *, const void *, size_t, size_t)                                 \
    X(backend_cpu_buffer_from_ptr, Buffer, void *, size_t)                                                             \
    X(backend_buffer_get_size, size_t, Buffer)                                                                         \
    X(backend_buffer_is_host, bool, Buffer)                                                                            \
    X(backend_tensor_copy_async, void, Backend, Backend, const Tensor *, Tensor *)

struct UploadAbi {
#define SSD_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__);
    SSD_UPLOAD_FUNCTIONS(SSD_DECLARE)
#undef SSD_DECLARE

    Slot<bool(Device, const Tensor *)> device_offloads;
    Slot<void(Backend, Tensor *, const void *, size_t, size_t)> backend_set;
    Slot<bool(Backend, Backend, const Tensor *, Tensor *)> backend_copy;
    Slot<Buffer(BufferType, size_t)> buffer_type_allocate;
    Slot<void(Buffer)> buffer_free;
};

// Throws an Error that says which check failed.
UploadAbi check_uploads(const Abi & abi);

} // namespace ssd::host
