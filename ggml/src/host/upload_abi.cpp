#include "host/upload_abi.h"

#include "host/slots.h"
#include "host/small_tensors.h"
#include "runtime/loaded_libraries.h"

namespace ssd::host {
namespace {

// After a marker that answers no, the host would copy the tensor by other means.
template <int INDEX> intptr_t willing_marker() { return marker<INDEX>() + 1; }

template <int... INDEX> auto willing_markers(std::integer_sequence<int, INDEX...>) {
    return std::array{willing_marker<INDEX>...};
}

// The host deletes a buffer that it frees, so this takes a real one, which has nothing of its own to free.
void check_freeing(const Abi & abi, const UploadAbi & found) {
    alignas(256) char memory[256];
    const Buffer buffer = found.backend_cpu_buffer_from_ptr(memory, sizeof memory);
    require(buffer != nullptr, "it could not make a buffer");
    called_marker = -1;
    if (auto & free = found.buffer_free.in(buffer); !free) {
        free = [](Buffer) { marker<0>(); };
    }
    abi.ggml.backend_buffer_free(buffer);
    require(called_marker == 0, "its buffers have an unknown layout");
}

} // namespace

UploadAbi check_uploads(const Abi & abi) {
    const LoadedLibraries libraries("libggml");
    UploadAbi found{};
#define SSD_BIND(name, ...) require(libraries.bind(found.name, "ggml_" #name), "no loaded libggml has ggml_" #name);
    SSD_UPLOAD_FUNCTIONS(SSD_BIND)
#undef SSD_BIND

    float value = 0;
    Tensor to = SmallTensors::floats_at(nullptr, &value, 1);
    const Tensor from = to;
    find_slot(found.device_offloads, "offloading", [&](void * dummy) { found.backend_dev_offload_op(dummy, &to); });
    find_slot(found.backend_set, "setting a tensor",
              [&](void * dummy) { found.backend_tensor_set_async(dummy, &to, &value, 0, sizeof value); });
    find_slot(found.backend_copy, "copying a tensor", [&](void *) {
        auto willing = willing_markers(std::make_integer_sequence<int, MAX_SLOTS>());
        found.backend_tensor_copy_async(willing.data(), willing.data(), &from, &to);
    });
    find_slot(found.buffer_type_allocate, "allocating",
              [&](void * dummy) { abi.ggml.backend_buft_alloc_buffer(dummy, 1); });
    check_freeing(abi, found);
    return found;
}

} // namespace ssd::host
