// Chooses how to run a router. Pure.

#pragma once

#include "ops/moe/router/problem.h"
#include "runtime/chain.h"

#include <string>

namespace ssd::router {

// A block of the first launch has these, if the product is *sliced*. Otherwise it has a whole row, and one token.
constexpr int SLICE_COLUMNS = 128, SLICE_EXPERTS = 32, SLICE_TOKENS = 16;

struct Plan {
    bool is_sliced;
    int n_slice;
    int choice_threads;
    int norm_blocks; // of the second launch, for each token
    Link first, second;
    int64_t scratch_bytes; // float [n_token][n_slice][n_expert + 1]: the products, and the squares for a norm
};

// Throws an Error that is UNSUPPORTED where it cannot run the problem.
Plan plan(const Problem & problem, const Card & card);
std::string describe(const Problem & problem);

} // namespace ssd::router
