// Chooses how to sample. Pure.

#pragma once

#include "ops/sampler/problem.h"
#include "runtime/chain.h"

#include <string>

namespace ssd::sampler {

constexpr int N_THREAD = 256, KEYS_OF_THREAD = 32, SLICE = N_THREAD * KEYS_OF_THREAD;

struct Plan {
    int n_slice; // of a row: the blocks of the first launch
    Link link;
    // For MOST_ROWS rows, so that a pass can put them together. Each has the best keys of its slices, and its scalar.
    int64_t scratch_bytes;
};

// Throws an Error that is UNSUPPORTED where it cannot run the program.
Plan plan(const Program & program, const Card & card);
std::string describe(const Program & program);

} // namespace ssd::sampler
