// Tells graphs apart far more quickly than the rules can read them.

#pragma once

#include "graph/ggml.h"

namespace ssd::graph {

// Hashes of all that the rules, or the host's capture, can see of a graph.
struct Signature {
    uint64_t whole = 0;          // never 0 for a graph
    uint64_t structure = 0;      // its ops and edges, and which nodes are empty; without sizes, parameters or addresses
    std::vector<uint64_t> nodes; // each with its operands, through any views
};

Signature signature_of(const Graph & graph);

constexpr uint64_t fold_product(uint64_t a, uint64_t b) {
    const __uint128_t product = __uint128_t(a) * b;
    return uint64_t(product) ^ uint64_t(product >> 64);
}

constexpr uint64_t mix(uint64_t a, uint64_t b) { return fold_product(a ^ 0x9e3779b97f4a7c15, b ^ 0xc2b2ae3d27d4eb4f); }

} // namespace ssd::graph
