// A small block of experts for their proofs, and the plain references for it and for its router.

#pragma once

#include "graph/samples/products.h"
#include "ops/moe/shared.h"

namespace ssd::moe {

// Turns a token's logits into its scores, and the chosen ones of those into their weights.
void apply_gating(const matmul::Choice & choice, std::vector<float> & logits);
void weigh(const matmul::Choice & choice, std::vector<float> & chosen);

// The form of a router that a block runs itself. With no `logits` there is none.
struct SampleRouter {
    const matmul::Problem * logits = nullptr;
    matmul::Routing routing = {};
    matmul::Activations input = {};

    int form() const; // for graph::Kernel::variant
};

// It has one product; or up and down, with a squared ReLU between; or the gate, up and down.
struct SampleBlock {
    // Each stage has the type, the scales, the biases and the GLU of one of `like`. The last also has its sums, and
    // memory for `out`.
    SampleBlock(graph::Rig & rig, const std::vector<matmul::Problem> & like, const SharedExpert & shared_like,
                int n_token, bool is_summed, const SampleRouter & router = {});

    matmul::Routing routing; // with the router's weights, where it is summed; or only with its choice
    matmul::Activations tokens;
    std::vector<matmul::Problem> stages;
    SharedExpert shared;
    std::optional<matmul::Problem> logits;
    std::vector<float> exact; // a row for each assignment, or where it is summed for each token
};

// For graph::Kernel::variant.
inline int form_of(const SharedExpert & shared) { return samples::form_of(shared.stages) ^ bool(shared.token_gate); }

} // namespace ssd::moe
