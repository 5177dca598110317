// Chooses how to run a router. Pure.

#pragma once

#include "ops/moe/router/problem.h"
#include "runtime/chain.h"

#include <string>

namespace ssd::router {

constexpr int WIDE_TILE = 4;

struct Plan {
    int tile; // a block of the first launch has this many experts, and as many tokens: 1 or WIDE_TILE
    int choice_threads;
    int norm_blocks; // of the second launch, for each token
    Link first, second;
    int64_t scratch_bytes; // float [n_token][n_expert + 1]: the logits, and what the norm multiplies by
};

// Throws an Error that is UNSUPPORTED where it cannot run the problem.
Plan plan(const Problem & problem, const Card & card);
std::string describe(const Problem & problem);

} // namespace ssd::router
