// The operands of a product's proof, and the plain reference for it.

#pragma once

#include "graph/proof.h"
#include "ops/projection/problem.h"

namespace ssd::projection {

using graph::Periodic, graph::Rig, graph::SampleMatrix;

// Rows of about `wanted` columns, whose last tile is as ragged as that of the real ones.
inline int sample_columns(int wanted, int real) { return wanted + real % 256; }

struct SampleTokens {
    Activations activations; // on the device
    Periodic values;         // after their function
};

// They have the function of `like`, and their products with `weights` are about 1. With none, they fit FP8 exactly.
SampleTokens sample_tokens(Rig & rig, const Activations & like, int n_token, const SampleMatrix & weights);

// Rows from `first_row` on. The result has a row of `n_row` for each token.
Periodic times(const Periodic & tokens, const Periodic & weights, int n_row, int first_row = 0);

// Each of these is in the sample where it is in `like`: the scale, and the residual. `exact` has the product before
// them, and gets the result.
Product sample_product(Rig & rig, const Product & like, const SampleMatrix & weights, int n_row,
                       std::vector<float> & exact);

// Adds random values to `exact`, and gives them on the device.
const float * sample_residual(Rig & rig, std::vector<float> & exact);

inline float squared_relu(float x) { return x > 0 ? x * x : 0; }

} // namespace ssd::projection
