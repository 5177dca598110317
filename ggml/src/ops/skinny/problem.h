// A skinny product, and what makes it one of experts. ops/experts/problem.h defines an assignment.

#pragma once

#include "ops/experts/problem.h"
#include "ops/projection/problem.h"

namespace ssd::skinny {

// out = (scale (activations weights^T) + residual) factor + second_residual, where any type of weights may have a
// scale. A shared expert has both sums, and Granite the factor.
struct Product : ssd::Product {
    float factor = 1;
    const float * second_residual = nullptr; // it may lie where `residual` may
};

// The product's weights are then those of expert 0, and its result has a row for each assignment:
//
//     router_weights[assignment] (scales[e] (activations weights[e]^T) + biases[e])
struct Routed {
    experts::Routing routing; // its ids are NULL for a dense product
    int n_sharing = 1;        // assignments that share a row of the activations
    int64_t expert_bytes;
    const float *scales, *biases, *router_weights; // each may be NULL
    int64_t bias_stride;
    int n_summed = 1; // or n_used: the result then has a row for each token, with the sum of its assignments
};

// For the first launch of routed experts, as the one before it may be their router. The next starts once that has
// ended, and can read copies of its choice: the host may put the experts' result over the originals.
struct Fence {
    experts::Routing routing;     // its ids are NULL where there is no fence
    const float * router_weights; // or NULL
    int32_t * ids_copy;           // [n_assignment], as is the next
    float * weights_copy;
};

} // namespace ssd::skinny
