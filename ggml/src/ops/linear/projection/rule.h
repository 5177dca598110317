// The rule for products of weights and activations in prefill, as far as other rules build on it.

#pragma once

#include "graph/rule.h"
#include "matmul/problem.h"

namespace ssd::projection {

// Whether GGML_SSD_PROJECTION leaves a product to the skinny rule's default. `off` leaves it none, and a value that
// forces a path only those of a decode.
bool leaves_to_skinny(int64_t n_token);

// Whether the node at `position` is a product that none of the everyday reasons leaves to the host.
bool would_take(const graph::Survey & survey, int position);

// Adds the product at `position` to a take that ends right before it, and leaves its activations unwritten:
// `activations` stands for them. Throws a Mismatch or an Error to decline.
graph::Take continue_take(const graph::Survey & survey, graph::Take take, int position,
                          const matmul::Activations & activations);

} // namespace ssd::projection
