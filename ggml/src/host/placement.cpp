#include "host/placement.h"

#include "host/offloading.h"
#include "runtime/error.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>

namespace ssd::host {
namespace {

using namespace graph;

constexpr int64_t LEAST_OFFLOADED_BATCH = 32; // of the host's CUDA backend

enum class Place { ANY, CPU, GPU, GPU_AFTER_UPLOAD };

// The layer that owns these weights or this cache, or -1. Both go by llama.cpp's names.
int layer_of_weights(const Tensor & tensor) {
    int layer = -1;
    return std::sscanf(tensor.name, "blk.%d.", &layer) == 1 ? layer : -1;
}

bool is_of_output(const Tensor & tensor) { return std::strncmp(tensor.name, "output", 6) == 0; }

int layer_of_cache(const Tensor & tensor) {
    int layer = -1;
    const char * const suffix = std::strrchr(tensor.name, '_');
    return std::strncmp(tensor.name, "cache_", 6) == 0 && std::sscanf(suffix, "_l%d", &layer) == 1 ? layer : -1;
}

int count_layers(const Nodes & nodes) {
    int n_layer = 0;
    for (int position = 0; position < nodes.size(); ++position) {
        for (const Tensor * source : nodes[position].src) {
            n_layer = std::max(n_layer, source ? layer_of_weights(*source) + 1 : 0);
        }
    }
    return n_layer;
}

// The node's first operand that belongs to a layer or to the output.
const Tensor * weights_of(const Nodes & nodes, const Tensor & node) {
    for (const Tensor * source : node.src) {
        const Tensor * const base = source ? &nodes.base(*source) : nullptr;
        if (base && base->op == nodes.words.none && (is_of_output(*base) || layer_of_weights(*base) >= 0)) {
            return base;
        }
    }
    return nullptr;
}

// A node runs where the cache is that it writes, or else where its first weights are.
Place own_place(const Nodes & nodes, const Tensor & node, const Placement & placement, int n_layer) {
    const int first_on_gpu = placement.n_gpu_layer < 0 ? 0 : n_layer + 1 - placement.n_gpu_layer;
    if (const int layer = node.view_src ? layer_of_cache(*node.view_src) : -1; layer >= 0) {
        return layer < first_on_gpu ? Place::CPU : Place::GPU;
    }
    const Tensor * const weights = weights_of(nodes, node);
    if (!weights) {
        return Place::ANY;
    }
    const int layer = is_of_output(*weights) ? n_layer : layer_of_weights(*weights);
    const bool is_experts = std::strstr(weights->name, ".ffn_") && std::strstr(weights->name, "exps");
    if (layer >= first_on_gpu && !(is_experts && layer < placement.n_cpu_moe)) {
        return Place::GPU;
    }
    return placement.offloads && batch_of(nodes.words, node) >= LEAST_OFFLOADED_BATCH ? Place::GPU_AFTER_UPLOAD
                                                                                      : Place::CPU;
}

} // namespace

Placement Placement::parse(const std::string & text) {
    Placement read;
    if (std::istringstream words(text); !(words >> read.n_gpu_layer >> read.n_cpu_moe >> read.offloads)) {
        throw Error(GGML_SSD_INVALID, "GGML_SSD_EXPLAIN_PLACEMENT is not two numbers of layers and a 0 or 1");
    }
    return read;
}

std::vector<Split> splits_of(const Nodes & nodes, const Placement & placement) {
    const int n_layer = count_layers(nodes);
    std::vector<Place> places(nodes.size(), Place::ANY);
    for (int position = 0; position < nodes.size(); ++position) {
        if (nodes.does_work(nodes[position])) {
            places[position] = own_place(nodes, nodes[position], placement, n_layer);
        }
    }

    // The other nodes go to the card if the nearest placed node on either side is there.
    std::vector<bool> is_on_gpu(nodes.size());
    for (const bool is_forward : {true, false}) {
        bool follows_gpu = false;
        for (int i = 0; i < nodes.size(); ++i) {
            const int position = is_forward ? i : nodes.size() - 1 - i;
            follows_gpu = places[position] == Place::ANY ? follows_gpu : places[position] != Place::CPU;
            is_on_gpu[position] = is_on_gpu[position] || follows_gpu;
        }
    }

    std::vector<Split> splits;
    for (int position = 0; position < nodes.size(); ++position) {
        if (splits.empty() || places[position] == Place::GPU_AFTER_UPLOAD ||
            (splits.back().is_on_gpu != is_on_gpu[position] && nodes.does_work(nodes[position]))) {
            const bool uploads = places[position] == Place::GPU_AFTER_UPLOAD;
            splits.push_back(
                {position, 0, is_on_gpu[position], uploads ? weights_of(nodes, nodes[position]) : nullptr});
        }
        ++splits.back().n_node;
    }
    return splits;
}

} // namespace ssd::host
