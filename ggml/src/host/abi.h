// The host's public functions, and what the self-check has found out about its private structs.

#pragma once

#include "graph/ggml.h"

#include <string>

namespace ssd::host {

using namespace graph;

// Opaque pointers to the host's objects.
using Backend = void *;
using Device = void *;
using Registry = void *;
using Context = void *;
using Buffer = void *;
using BufferType = void *;

struct InitParams {
    size_t bytes;
    void * memory;
    bool no_alloc;
};

// Each is the host's function of this name with "ggml_" before it.
#define SSD_HOST_FUNCTIONS(X)                                                                                          \
    X(version, const char *)                                                                                           \
    X(commit, const char *)                                                                                            \
    X(init, Context, InitParams)                                                                                       \
    X(free, void, Context)                                                                                             \
    X(op_name, const char *, int)                                                                                      \
    X(op_desc, const char *, const Tensor *)                                                                           \
    X(get_type_traits, const TypeTraits *, Type)                                                                       \
    X(fp16_to_fp32_row, void, const void *, float *, int64_t)                                                          \
    X(tensor_overhead, size_t)                                                                                         \
    X(nbytes, size_t, const Tensor *)                                                                                  \
    X(get_data, void *, const Tensor *)                                                                                \
    X(get_name, const char *, const Tensor *)                                                                          \
    X(set_output, void, Tensor *)                                                                                      \
    X(new_tensor_2d, Tensor *, Context, Type, int64_t, int64_t)                                                        \
    X(view_2d, Tensor *, Context, Tensor *, int64_t, int64_t, size_t, size_t)                                          \
    X(silu, Tensor *, Context, Tensor *)                                                                               \
    X(swiglu_split, Tensor *, Context, Tensor *, Tensor *)                                                             \
    X(custom_4d, Tensor *, Context, Type, int64_t, int64_t, int64_t, int64_t, Tensor **, int,                          \
      decltype(CustomOp::function), int, void *)                                                                       \
    X(new_graph_custom, Graph *, Context, size_t, bool)                                                                \
    X(build_forward_expand, void, Graph *, Tensor *)                                                                   \
    X(graph_nodes, Tensor **, Graph *)                                                                                 \
    X(graph_n_nodes, int, Graph *)                                                                                     \
    X(backend_reg_count, size_t)                                                                                       \
    X(backend_reg_get, Registry, size_t)                                                                               \
    X(backend_reg_name, const char *, Registry)                                                                        \
    X(backend_reg_dev_count, size_t, Registry)                                                                         \
    X(backend_reg_dev_get, Device, Registry, size_t)                                                                   \
    X(backend_reg_get_proc_address, void *, Registry, const char *)                                                    \
    X(backend_dev_name, const char *, Device)                                                                          \
    X(backend_dev_memory, void, Device, size_t *, size_t *)                                                            \
    X(backend_dev_supports_op, bool, Device, const Tensor *)                                                           \
    X(backend_dev_init, Backend, Device, const char *)                                                                 \
    X(backend_dev_buffer_type, BufferType, Device)                                                                     \
    X(backend_buft_alloc_buffer, Buffer, BufferType, size_t)                                                           \
    X(backend_buft_get_alloc_size, size_t, BufferType, const Tensor *)                                                 \
    X(backend_buffer_get_base, void *, Buffer)                                                                         \
    X(backend_buffer_get_type, BufferType, Buffer)                                                                     \
    X(backend_buffer_get_usage, int, Buffer)                                                                           \
    X(backend_buffer_set_usage, void, Buffer, int)                                                                     \
    X(backend_buffer_free, void, Buffer)                                                                               \
    X(backend_tensor_set, void, Tensor *, const void *, size_t, size_t)                                                \
    X(backend_tensor_get, void, const Tensor *, void *, size_t, size_t)                                                \
    X(backend_synchronize, void, Backend)                                                                              \
    X(backend_free, void, Backend)                                                                                     \
    X(backend_graph_compute_async, int, Backend, Graph *)                                                              \
    X(backend_event_new, Event *, Device)                                                                              \
    X(backend_event_free, void, Event *)                                                                               \
    X(backend_event_record, void, Event *, Backend)                                                                    \
    X(backend_event_wait, void, Backend, Event *)

struct Functions {
#define SSD_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__);
    SSD_HOST_FUNCTIONS(SSD_DECLARE)
#undef SSD_DECLARE
};

// Where an object keeps a function, counted in pointers from its start.
template <class Function> struct Slot {
    int index;

    Function *& in(void * object) const { return static_cast<Function **>(object)[index]; }
};

constexpr int MAX_SLOTS = 64;

struct Abi {
    Functions ggml;
    Vocabulary words;
    std::string version; // ggml's, and its commit
    int api_version;
    bool graphs_have_uid;

    Slot<const char *(Registry)> registry_name;
    Slot<size_t(Registry)> registry_device_count;
    Slot<void *(Registry, const char *)> registry_function;
    Slot<Backend(Device, const char *)> device_init;
    Slot<void(Backend)> backend_free;
    Slot<int(Backend, Graph *)> backend_compute;
    Slot<void(Backend, Event *)> backend_wait;
    Slot<void(Backend, Graph *, void *)> backend_optimize;
    Slot<size_t(BufferType, const Tensor *)> buffer_type_size;

    // No public function calls that slot. It is the last of a backend's functions, and the device comes after it.
    bool can_optimize(Backend backend, Device device) const {
        return static_cast<Device *>(backend)[backend_optimize.index + 1] == device;
    }
};

// Examines the ggml in this process and changes nothing in it. Throws an Error that says which check failed.
Abi self_check();

} // namespace ssd::host
