// The router of a mixture of experts, for few tokens: logits = activations weights^T + logit_bias, and its choice.

#pragma once

#include "matmul/problem.h"

namespace ssd::router {

using matmul::Activations, matmul::Gating;

constexpr int MOST_TOKENS = 127, MOST_EXPERTS = 1024;

struct Problem : matmul::Choice {
    Activations activations; // with a norm, or no prologue
    float * normed;          // with NORM, written: [n_token][n_column]
    const float * weights;   // [n_expert][n_column]
    int n_expert, n_used;

    const float * logit_bias; // [n_expert], or NULL

    int32_t * order; // [n_token][n_expert]
    float * out;     // [n_token][n_used]
};

} // namespace ssd::router
