// The nodes that a projection can fold in. Each runs right before or after it, so no other node's work is passed.

#pragma once

#include "common/projection_problem.h"
#include "rules/nodes.h"

#include <optional>

namespace ssd::rules {

// A tensor as evenly spaced, aligned rows of F32, if it is that.
std::optional<Activations> rows_as_activations(const Tensor & tensor);

bool reads(const Activations & activations, const Range & range);

struct FunctionBefore {
    Activations activations;
    std::vector<int> positions;
};

// The norm, squared ReLU or gate that makes the activations of the product at `position`. Others may read its result.
std::optional<FunctionBefore> function_before(const Nodes & nodes, int position);

// Puts the weights' scale and the residual sum in `product`, and returns their positions. `still_read` is what must
// outlast the first results, or NULL.
std::vector<int> fold_nodes_after(const Nodes & nodes, int position, const Activations * still_read, Product & product);

} // namespace ssd::rules
