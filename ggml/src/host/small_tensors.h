// A few floats in one of the host's compute buffers, for nodes of our own making.

#pragma once

#include "host/abi.h"
#include "runtime/error.h"

#include <memory>

namespace ssd::host {

class SmallTensors {
  public:
    SmallTensors(const Abi & abi, Device device, int n_float)
        : abi(abi), buffer(nullptr, abi.ggml.backend_buffer_free) {
        const BufferType type = abi.ggml.backend_dev_buffer_type(device);
        buffer.reset(abi.ggml.backend_buft_alloc_buffer(type, n_float * sizeof(float)));
        if (!buffer) {
            throw Error(GGML_SSD_UNAVAILABLE, "there is no memory for a small buffer");
        }
        abi.ggml.backend_buffer_set_usage(buffer.get(), COMPUTE_USAGE);
    }

    Tensor leaf(int first, int n_column, int n_row = 1) const {
        float * const floats = static_cast<float *>(abi.ggml.backend_buffer_get_base(buffer.get()));
        Tensor tensor = floats_at(buffer.get(), floats + first, n_column, n_row);
        tensor.op = abi.words.none;
        return tensor;
    }

    static Tensor floats_at(Buffer buffer, void * data, int n_column, int n_row = 1) {
        Tensor tensor{};
        tensor.type = F32;
        tensor.buffer = buffer;
        tensor.data = static_cast<char *>(data);
        for (int axis = 0; axis < 4; ++axis) {
            tensor.ne[axis] = axis == 0 ? n_column : axis == 1 ? n_row : 1;
            tensor.nb[axis] = axis == 0 ? sizeof(float) : tensor.nb[axis - 1] * tensor.ne[axis - 1];
        }
        return tensor;
    }

    // Makes `result` an op of two operands.
    void connect(Tensor & result, int op, Tensor & a, Tensor & b) const {
        result.op = op;
        result.flags = abi.words.compute_flag;
        result.src[0] = &a;
        result.src[1] = &b;
    }

    // The host's fusions look nodes up in its hash set, and find none.
    static Graph graph_of(Tensor ** nodes, int n_node) {
        static int32_t use_count;
        static uint32_t is_used;
        static Tensor * no_key;
        return {0, n_node, 0, nodes, {}, nullptr, &use_count, 1, &is_used, &no_key, 0, 0};
    }

  private:
    const Abi & abi;
    std::unique_ptr<void, void (*)(Buffer)> buffer;
};

} // namespace ssd::host
