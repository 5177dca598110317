// The nodes that a dense product can fold in. Each runs right before or after it, so no other node's work is passed.

#pragma once

#include "graph/nodes.h"
#include "matmul/problem.h"

#include <optional>

namespace ssd::patterns {

using namespace graph;
using matmul::Activations;

// A tensor as evenly spaced, aligned rows of F32, if it is that.
std::optional<Activations> rows_as_activations(const Tensor & tensor);

struct FunctionBefore {
    Activations activations;
    std::vector<int> positions;
};

// The norm, squared ReLU or gate that makes the activations of the product at `position`.
std::optional<FunctionBefore> function_before(const Nodes & nodes, int position);

// A node that takes over as a product's output, and the operand that it brings. They come in this order:
//
//     out = (scale product + residual) factor + second residual
struct NodeAfter {
    enum Role { SCALE, RESIDUAL, FACTOR, SECOND_RESIDUAL };

    int position;
    Role role;
    const Tensor * operand; // NULL for the factor
    float factor;

    bool is_sum() const { return role == RESIDUAL || role == SECOND_RESIDUAL; }
};

// What a kernel can fold in.
struct Foldable {
    bool scales_any_type; // or else only F8_E4M3
    NodeAfter::Role last;
};

// As many of those as follow the product at `position`.
std::vector<NodeAfter> nodes_after(const Nodes & nodes, int position, Foldable foldable);

// Has the epilogue do that node's work, and write its result.
void fold(matmul::Epilogue & epilogue, const Nodes & nodes, const NodeAfter & node);

} // namespace ssd::patterns
