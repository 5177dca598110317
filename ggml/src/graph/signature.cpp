#include "graph/signature.h"

#include <array>
#include <cstring>

namespace ssd::graph {
namespace {

constexpr size_t word_at(size_t offset) { return offset / 8; }
constexpr size_t OP = word_at(offsetof(Tensor, op)), SOURCES = word_at(offsetof(Tensor, src));
constexpr size_t VIEW = word_at(offsetof(Tensor, view_src)), END = word_at(offsetof(Tensor, name));
constexpr size_t RARE_PARAMETERS = OP + 2, RARE_SOURCES = SOURCES + 3; // from here on they are mostly zero
constexpr size_t N_RECENT = 256;

constexpr auto KEYS = [] {
    std::array<uint64_t, END + 1> keys{};
    for (size_t i = 0; i < keys.size(); ++i) {
        keys[i] = mix(i, 1);
    }
    return keys;
}();

uint64_t word(const Tensor & tensor, size_t i) {
    uint64_t value;
    std::memcpy(&value, reinterpret_cast<const char *>(&tensor) + 8 * i, 8);
    return value;
}

// Each word has a key of its own, so the products do not wait for each other.
template <size_t FIRST, size_t LAST> uint64_t hash_of(const Tensor & tensor) {
    uint64_t sum = 0;
#pragma GCC unroll 8
    for (size_t i = FIRST; i < LAST; i += 2) {
        sum += fold_product(word(tensor, i) ^ KEYS[i], (i + 1 < LAST ? word(tensor, i + 1) : 0) ^ KEYS[i + 1]);
    }
    return sum;
}

template <size_t FIRST, size_t LAST> bool has_any(const Tensor & tensor) {
    uint64_t any = 0;
#pragma GCC unroll 8
    for (size_t i = FIRST; i < LAST; ++i) {
        any |= word(tensor, i);
    }
    return any != 0;
}

// Its address, type, sizes, strides and memory. Padding follows the type, and the buffer goes with the memory.
uint64_t hash_of_layout(const Tensor & tensor) {
    return mix(uintptr_t(&tensor) << 8 | tensor.type, uintptr_t(tensor.data)) + hash_of<2, OP>(tensor);
}

} // namespace

Signature signature_of(const Graph & graph) {
    // What a reader sees of the tensors that came last.
    struct Seen {
        const Tensor * tensor;
        uint64_t hash;
    } recent[N_RECENT] = {};
    const auto place_of = [&](const Tensor * t) -> Seen & { return recent[uintptr_t(t) / sizeof(Tensor) % N_RECENT]; };

    Signature signature{0, graph.is_part(), std::vector<uint64_t>(graph.n_node)};
    for (int i = 0; i < graph.n_node; ++i) {
        const Tensor & node = *graph.nodes[i];
        const bool has_rare_sources = has_any<RARE_SOURCES, VIEW>(node);
        const uint64_t structure =
            mix(uintptr_t(&node) << 8 | node.op, uintptr_t(node.view_src)) + hash_of<SOURCES - 1, RARE_SOURCES>(node) +
            (has_rare_sources ? hash_of<RARE_SOURCES, VIEW>(node) : 0) + 2 * graph.use_count(&node) + !node.n_element();
        const uint64_t layout = hash_of_layout(node);
        uint64_t own = structure + layout + hash_of<OP, RARE_PARAMETERS>(node);
        if (has_any<RARE_PARAMETERS, SOURCES - 1>(node)) {
            own += hash_of<RARE_PARAMETERS, SOURCES - 1>(node);
        }
        for (size_t j = 0; j < (has_rare_sources ? VIEW : RARE_SOURCES) - SOURCES; ++j) {
            if (const Tensor * source = node.src[j]) {
                Seen & seen = place_of(source);
                seen = seen.tensor == source ? seen : Seen{source, hash_of_layout(*source) + source->op};
                own += seen.hash;
            }
        }
        place_of(&node) = {&node, node.view_src ? own : layout};
        signature.nodes[i] = own;
        signature.structure = mix(signature.structure, structure);
        signature.whole = mix(signature.whole, own);
    }
    signature.whole = mix(signature.whole, signature.structure) | 1;
    return signature;
}

} // namespace ssd::graph
