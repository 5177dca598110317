// Recognises what follows a routed block's sum, by its edges:
//
//     out = (sum + shared expert, or a residual) [* factor] [+ residual]

#pragma once

#include "graph/patterns/neighbours.h"
#include "ops/moe/pattern.h"
#include "ops/moe/shared.h"

namespace ssd::moe {

struct Ending {
    explicit Ending(int last = -1) : last(last) {}

    SharedExpert shared;                  // with no codebooks yet
    std::vector<const Tensor *> products; // of its stages
    std::vector<const Tensor *> constants;
    std::vector<int> positions;   // of its nodes and of the sum with it
    std::vector<NodeAfter> after; // the nodes from there on
    int last;                     // which holds the result

    int n_node() const { return int(positions.size() + after.size()); }
};

// The ways to end the block whose first product is `first`, the best first. The last folds in nothing.
std::vector<Ending> endings_after(const Nodes & nodes, const Tensor & first, int at_sum);

// Adds its nodes, what they read, and the result, which is written in the last of `phases` alone.
void claim_ending(Claim & claim, const Nodes & nodes, const Ending & ending, Span phases);

// Has the down product's epilogue write the result. A shared expert's is yet to become its residual.
void fold(matmul::Epilogue & epilogue, const Nodes & nodes, const Ending & ending);

// The shared expert with all that it needs to run. Throws a Mismatch or an Error to decline.
SharedExpert ready_shared(const Survey & survey, const Ending & ending);

// The end of the down product's line in the log.
std::string describe(const SharedExpert & shared);

} // namespace ssd::moe
