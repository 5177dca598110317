#include "host/input_abi.h"

#include "host/slots.h"
#include "host/small_tensors.h"
#include "runtime/loaded_libraries.h"

namespace ssd::host {

InputAbi check_inputs(const Abi & abi) {
    const LoadedLibraries libraries("libggml");
    InputAbi found{};
    static_cast<UploadAbi &>(found) = check_uploads(abi);
#define SSD_BIND(name, ...) require(libraries.bind(found.name, "ggml_" #name), "no loaded libggml has ggml_" #name);
    SSD_INPUT_FUNCTIONS(SSD_BIND)
#undef SSD_BIND

    find_slot(found.backend_finish, "waiting for a backend", abi.ggml.backend_synchronize);
    find_slot(found.buffer_set, "writing to a buffer", [&](void * dummy) {
        float value = 0;
        Tensor tensor = SmallTensors::floats_at(dummy, &value, 1);
        abi.ggml.backend_tensor_set(&tensor, &value, 0, sizeof value);
    });
    found.n_buffer_slot = place_of(abi.ggml.backend_buffer_get_type);
    require(found.buffer_set.index < found.n_buffer_slot && found.n_buffer_slot < MAX_SLOTS,
            "its buffers have an unknown layout");
    return found;
}

} // namespace ssd::host
