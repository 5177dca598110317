// A small routed block for the proofs of experts, and its plain reference.

#pragma once

#include "graph/samples/products.h"

namespace ssd::moe {

// It has one product; or up and down, with a squared ReLU between; or the gate, up and down.
struct SampleBlock {
    // Each stage has the type, the scales and the biases of one of `like`.
    SampleBlock(graph::Rig & rig, const std::vector<matmul::Problem> & like, int n_token, bool is_summed);

    matmul::Routing routing; // with the router's weights, where it is summed
    matmul::Activations tokens;
    std::vector<matmul::Problem> stages;
    std::vector<float> exact; // a row for each assignment, or where it is summed for each token
};

// What sets one such block apart from another, for graph::Kernel::variant.
inline int form_of(const std::vector<matmul::Problem> & stages) {
    int form = 1;
    for (const matmul::Problem & p : stages) {
        form = form << 8 | int(p.weights.type) << 2 | graph::bits_of(p.epilogue.scales, p.epilogue.biases);
    }
    return form;
}

} // namespace ssd::moe
