// The operands of a product's proof, and the plain reference for it.

#pragma once

#include "graph/proof.h"
#include "matmul/problem.h"

namespace ssd::samples {

using graph::Periodic, graph::Rig, graph::SampleMatrix, matmul::Activations, matmul::Prologue;

// Rows of about `wanted` columns, whose last tile is as ragged as that of the real ones.
inline int sample_columns(int wanted, int real) { return wanted + real % 256; }

struct SampleTokens {
    Activations activations; // on the device
    Periodic values;         // after their prologue
};

// They have the prologue of `like`, and their products with `weights` are about 1. With none, they fit FP8 and int8
// exactly, as a gate would double their error and bring a right kernel near the tolerance.
SampleTokens sample_tokens(Rig & rig, const Activations & like, int n_token, const SampleMatrix & weights);

// Rows from `first_row` on. The result has a row of `n_row` for each token.
Periodic times(const Periodic & tokens, const Periodic & weights, int n_row, int first_row = 0);

// Its blocks are drawn from those of `like`.
inline SampleMatrix sample_matrix(Rig & rig, const matmul::Weights & like, int n_row, int n_column) {
    return rig.matrix(int(like.type), n_row, n_column, like.data, like.n_row * like.row_bytes);
}

// Those weights as a product has them, with `n_row` for each expert.
matmul::Weights weights_of(const SampleMatrix & weights, const matmul::Weights & like, int n_row);

// A dense product with the epilogue of `like`. `exact` has the product before that, and gets the result.
matmul::Problem sample_product(Rig & rig, const matmul::Problem & like, const SampleMatrix & weights, int n_row,
                               const Activations & activations, std::vector<float> & exact);

// Gives `e` the residuals and the factor of `like`, and applies them to `exact`.
void add_sample_sums(Rig & rig, const matmul::Epilogue & like, matmul::Epilogue & e, std::vector<float> & exact);

// A hash of the products' types and epilogues, for graph::Kernel::variant.
int form_of(const std::vector<matmul::Problem> & problems);

inline float squared_relu(float x) { return x > 0 ? x * x : 0; }

inline float gated(const matmul::Glu & glu, float gate, float up) {
    const float g = std::min(gate, glu.limit);
    return g / (1 + std::exp(-g * (glu.slope + glu.cubic * g * g))) *
           (std::clamp(up, -glu.limit, glu.limit) + glu.offset);
}

// The same with a limit that a sample's values reach.
inline matmul::Glu sample_glu(matmul::Glu glu) {
    glu.limit = glu.limit == INFINITY ? glu.limit : 1;
    return glu;
}

} // namespace ssd::samples
