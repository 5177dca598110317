// The experts of few tokens, as rounds of products whose results stay in scratch. Pure.

#pragma once

#include "matmul/few_grouped.h"
#include "ops/moe/shared.h"

namespace ssd::skinny_experts {

// One product alone, or a whole block.
struct Problem {
    matmul::Routing routing;   // for a block, with the router's weights or else with its choice
    matmul::Activations input; // a row for each token, or for each assignment. With `logits` it may have a norm.
    // The one product; or up and down, with a squared ReLU between; or the gate, up and down. Each has only its
    // weights, scales, biases and GLU, but the last also has `out` and any sums.
    std::vector<matmul::Problem> stages;
    moe::SharedExpert shared = {};
    std::optional<matmul::Problem> logits = {}; // the router's weights and biases, if the block chooses by itself

    bool is_block() const { return stages.size() > 1; }
    bool is_down(size_t stage) const { return is_block() && stage + 1 == stages.size(); }
};

// The products of a round run together. A matvec's are, where the block has them:
//
//     1. the router's logits, the shared expert's gate and up, and its token gate
//     2. the routed gate and up, and the shared expert's down
//     3. the routed down, and the sums
//
// On tensor cores the first round has all gates and ups, and the second both downs.
struct Rounds {
    // Their results lie in the `bytes` from `memory` on.
    Rounds(const Problem & problem, matmul::Path path, char * memory);

    std::vector<std::vector<matmul::Problem>> products;
    std::optional<moe::SharedProducts> shared;
    int64_t bytes;
};

// On the path `few` the first launch has all gates and ups, with their function and any token gate. The second has both
// downs. There are none where a gate and its up cannot be paired.
struct Launches {
    // Their results lie in the `bytes` from `memory` on.
    Launches(const Problem & problem, char * memory);

    std::vector<std::vector<matmul::few_grouped::Product>> products;
    int64_t bytes; // but for the downs' terms, which come last
};

struct Plan {
    matmul::Path path;
    std::vector<std::vector<matmul::Plan>> rounds;
    std::vector<matmul::few_grouped::Layout> launches; // in their place, on the path `few`
    int64_t results;                                   // their offset in scratch, after all that the products use
    int64_t scratch_bytes;
};

constexpr int64_t LARGE_SHARED_BYTES = 13'000'000; // from which on a shared expert is much of a short step's block

// From this many tokens on, the path `few` is chosen for a problem that it runs.
int least_few_tokens(const std::vector<matmul::Problem> & stages, int64_t shared_bytes);
bool runs_on_few(const Problem & problem, const Card & card);

// `path` is that of a problem of the same form, or by default the fastest is chosen. Throws an Error that is
// UNSUPPORTED where it cannot run the problem.
Plan plan(const Problem & problem, const Card & card, std::optional<matmul::Path> path = {});

std::string describe(const Problem & problem, const Plan & plan, size_t stage);

} // namespace ssd::skinny_experts
