// The rule for products of weights and activations in prefill, as far as other ops build on it.

#pragma once

#include "graph/rule.h"
#include "ops/projection/problem.h"

namespace ssd::projection {

constexpr int DECODE_TOKENS = 8; // up to here the host multiplies each token by itself

// Those of MUL_MAT and MUL_MAT_ID.
enum Parameter { SUM_PRECISION, HINT, WEIGHT_PRECISION, ACTIVATION_PRECISION, PARAMETERS };

constexpr const char * UNKNOWN_PARAMETERS = "it has parameters that the kernels do not know";
constexpr const char * NO_KERNEL = "there is no kernel for its type of weights";

// Whether GGML_SSD_PROJECTION leaves a product to the skinny rule's default. `off` leaves it none, and a value that
// forces a path only those of a decode.
bool leaves_to_skinny(int64_t n_token);

// The tokens that the node multiplies by one matrix, or 0 if it does anything else.
int64_t tokens_of_product(const graph::Nodes & nodes, const graph::Tensor & node);

// Of such a node, whose type of weights is known, with nothing folded in. Throws a Mismatch or an Error to decline.
Product product_at(const graph::Survey & survey, int position);

// Why operands of this type would not give such a node the precision that it or the user asks for, or NULL.
const char * why_too_precise(const graph::Tensor & node, const WeightFormat & format, WeightType operands);

// Whether the node at `position` is a product that none of the everyday reasons leaves to the host.
bool would_take(const graph::Survey & survey, int position);

// Adds the product at `position` to a take that ends right before it, and leaves its activations unwritten:
// `activations` stands for them. Throws a Mismatch or an Error to decline.
graph::Take continue_take(const graph::Survey & survey, graph::Take take, int position,
                          const Activations & activations);

} // namespace ssd::projection
