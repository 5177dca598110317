// The router of a mixture of experts, for few tokens:
//
//     scores  = gating(activations weights^T + logit_bias)
//     order   = the experts by scores + choice_bias, the best first, and of two equal ones the lower
//     chosen  = the first n_used experts' scores, or their softmax
//     out     = scale chosen / max(sum(chosen) + sum_offset, least_sum), or with no division

#pragma once

#include "matmul/problem.h"

namespace ssd::router {

using matmul::Activations;

constexpr int MOST_TOKENS = 127, MOST_EXPERTS = 1024;

enum class Gating { NONE, SIGMOID, SOFTMAX };

struct Problem {
    Activations activations; // with a norm, or no prologue
    float * normed;          // with NORM, written: [n_token][n_column]
    const float * weights;   // [n_expert][n_column]
    int n_expert, n_used;

    const float *logit_bias, *choice_bias; // [n_expert], or NULL
    Gating gating;
    bool has_softmax_of_chosen, divides;
    float sum_offset, least_sum, scale;

    int32_t * order; // [n_token][n_expert]
    float * out;     // [n_token][n_used]
};

} // namespace ssd::router
