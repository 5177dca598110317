// A small problem in the form of a real one, for a proof, and its results by the plain recurrence.

#pragma once

#include "graph/proof.h"
#include "ops/delta_net/problem.h"

namespace ssd::delta_net {

// One number for the parts of a mixer that a problem has.
int form_of(const Problem & problem);

// Its rows hold q, k and v side by side, and it works on its caches in place.
struct Sample {
    Sample(graph::Rig & rig, const Problem & real, int n_seq, int n_token);

    // Of the states and the histories.
    void compare_caches(graph::Rig & rig) const;

    Problem problem;
    std::vector<float> output; // after the norm, if it has one

  private:
    std::vector<float> convolved(graph::Rig & rig, const std::vector<float> & rows);
    void recur(const std::vector<float> & qkv, const std::vector<float> & g, const std::vector<float> & beta);

    int n_channel;
    std::vector<float> states, histories;
};

} // namespace ssd::delta_net
