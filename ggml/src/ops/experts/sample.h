// A small routed block for the proofs of experts, and its plain reference.

#pragma once

#include "ops/experts/problem.h"
#include "ops/projection/sample.h"

namespace ssd::experts {

// It has one product; or up and down, with a squared ReLU between; or the gate, up and down.
struct SampleBlock {
    // Each stage has the type, the scales and the biases of one of `like`.
    SampleBlock(graph::Rig & rig, const std::vector<Matrices> & like, int n_token, bool is_summed);

    Routing routing;
    Activations tokens;
    std::vector<Matrices> stages;
    const float * router_weights = nullptr; // where it is summed
    std::vector<float> exact;               // a row for each assignment, or where it is summed for each token
};

// What sets one such block apart from another, for graph::Kernel::variant.
inline int form_of(const std::vector<Matrices> & stages) {
    int form = 1;
    for (const Matrices & m : stages) {
        form = form << 8 | int(m.type) << 2 | graph::bits_of(m.scales, m.biases);
    }
    return form;
}

} // namespace ssd::experts
