// A small scan or mixer for their proofs, and its plain reference: the recurrence, token by token.

#pragma once

#include "graph/proof.h"
#include "ops/mamba2/scan/problem.h"

namespace ssd::scan {

// It has two heads of the size of those of `like`, and is a mixer if that is.
struct Sample {
    Sample(graph::Rig & rig, const ScanProblem & like, int n_seq, int n_token);

    ScanProblem problem; // sequence s starts from row s

    // What it should write. A mixer's y is gated.
    std::vector<float> y, states, histories;
};

} // namespace ssd::scan
