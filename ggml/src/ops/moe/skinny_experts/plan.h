// The routed experts of few tokens, as a chain of products whose results stay in scratch. Pure.

#pragma once

#include "matmul/plan.h"

#include <vector>

namespace ssd::skinny_experts {

constexpr int MOST_ASSIGNMENTS = 1024; // each warp reads all their ids

// One product alone, or a whole routed block.
struct Problem {
    matmul::Routing routing;   // with the router's weights, for a block
    matmul::Activations input; // a row for each token, or for each assignment
    // The one product; or up and down, with a squared ReLU between; or the gate, up and down. Each has only its
    // weights, scales and biases.
    std::vector<matmul::Problem> stages;
    float * out; // a row for each assignment; of a block, for each token

    bool is_block() const { return stages.size() > 1; }
    bool is_down(size_t stage) const { return is_block() && stage + 1 == stages.size(); }
};

struct Plan {
    std::vector<matmul::Plan> stages; // all have one path

    // Offsets in scratch, after all that the products use.
    int64_t ids, router_weights;  // the routing snapshot
    std::vector<int64_t> results; // for each stage of a block: float [n_assignment][n_row]
    int64_t scratch_bytes;
};

// Throws an Error that is UNSUPPORTED where it cannot run the problem.
Plan plan(const Problem & problem, const Card & card);

// A stage with all that it needs to run. The stage after a gate has that one's activations.
matmul::Problem product_of(const Problem & problem, const Plan & plan, size_t stage, void * scratch);

std::string describe(const Problem & problem, const Plan & plan, size_t stage);

} // namespace ssd::skinny_experts
