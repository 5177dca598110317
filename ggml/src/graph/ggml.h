// The host's types, as far as the library relies on them. host/self_check.cpp tests each field that is used.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace ssd::graph {

constexpr int MAX_SOURCES = 10;
constexpr int STATUS_SUCCESS = 0, STATUS_FAILED = -1;
constexpr int WEIGHTS_USAGE = 1, COMPUTE_USAGE = 2; // of a buffer

// GGUF files store these numbers, so they do not drift.
enum Type : int { F32 = 0, F16 = 1, I32 = 26, I64 = 27, BF16 = 30 };

struct Tensor {
    Type type;
    void * buffer;
    int64_t ne[4]; // sizes, innermost first
    size_t nb[4];  // strides in bytes
    int op;
    int32_t op_params[16];
    int32_t flags;
    Tensor * src[MAX_SOURCES];
    Tensor * view_src;
    size_t view_offs;
    char * data;
    char name[64];
    void * extra;
    char padding[8];

    int64_t n_element() const { return ne[0] * ne[1] * ne[2] * ne[3]; }
};

struct Graph {
    int capacity, n_node, n_leaf;
    Tensor ** nodes;
    Tensor ** gradients[2];
    Tensor ** leaves;
    int32_t * use_counts; // by position in the hash set
    size_t hash_size;
    uint32_t * hash_used;
    Tensor ** hash_keys;
    int order;
    uint64_t uid; // the same for as long as the nodes are, or 0; not in older hosts: see Abi::graphs_have_uid

    // How many operands of the whole graph are `tensor`, where this may be a part of that graph. -1 if it is unknown.
    int use_count(const Tensor * tensor) const {
        for (size_t step = 0; use_counts && step < hash_size; ++step) {
            const size_t i = ((uintptr_t(tensor) >> 4) + step) % hash_size;
            if (!(hash_used[i / 32] >> i % 32 & 1)) {
                break;
            }
            if (hash_keys[i] == tensor) {
                return use_counts[i];
            }
        }
        return -1;
    }

    // A graph that was built whole has leaves. One that the scheduler or an RPC client cut from it has none.
    bool is_part() const { return n_leaf == 0; }

    // Other nodes under the same use counts, which the host's fusions read.
    Graph with_nodes(Tensor ** others, size_t count) const {
        return {0, int(count), 0, others, {}, nullptr, use_counts, hash_size, hash_used, hash_keys, order, 0};
    }
};

struct Event {
    void * device;
    void * cuda_event;
};

// The op_params of a custom op.
struct CustomOp {
    void (*function)(Tensor * node, int thread, int n_thread, void * user_data);
    int n_task; // -1 for one on each thread
    void * user_data;
};

struct TypeTraits {
    const char * name;
    int64_t block_length, interleave;
    size_t block_bytes;
    bool is_quantized;
    void (*to_float)(const void * blocks, float * values, int64_t n_value);
};

// The numbers that drift between hosts. Rules know ops by their names.
struct Vocabulary {
    std::vector<std::string_view> ops;             // by number
    const char * (*function_name)(const Tensor *); // of a UNARY or GLU node, such as "SILU"
    const TypeTraits * (*type_traits)(Type);
    int (*buffer_usage)(void * buffer);
    int none, view, reshape, permute, transpose, unary, glu, custom, add, mul_mat;
    int output_flag;
    int compute_flag; // 0 where the host computes every node

    auto dequantizer(Type type) const { return type_traits(type)->to_float; }

    // -1 if the host has no such op.
    int number_of(std::string_view op) const {
        const auto found = std::find(ops.begin(), ops.end(), op);
        return found == ops.end() ? -1 : int(found - ops.begin());
    }
};

} // namespace ssd::graph
