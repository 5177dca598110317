// Reads a chain of llama.cpp's samplers: any biases of the logits, TOP_K, and the small nodes that follow it.

#pragma once

#include "graph/claim.h"
#include "ops/sampler/problem.h"

namespace ssd::sampler {

struct Match {
    Program program;
    Row row;
    graph::Claim claim;
};

// The node at `position` is a TOP_K of one row. The chain ends before the first node that no instruction stands for.
// Throws a Mismatch.
Match match_chain(const graph::Nodes & nodes, int position);

} // namespace ssd::sampler
