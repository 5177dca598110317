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

// ggml's gated linear units that matmul::Glu covers.
constexpr const char * GLU_OPS[] = {"SWIGLU", "SWIGLU_OAI", "GEGLU", "GEGLU_QUICK"};

// The node's function, if it is one of those. Its operands may be swapped, or the halves of one.
std::optional<matmul::Glu> glu_of(const Nodes & nodes, const Tensor & node);

struct FunctionBefore {
    Activations activations;
    std::vector<int> positions;
};

// The norm, squared ReLU or gate that makes the activations of the product at `position`.
std::optional<FunctionBefore> function_before(const Nodes & nodes, int position);

// A GLU of two products, which runs right after the second.
struct GluAfter {
    int position;
    matmul::Glu glu;
    bool is_gate_first;
};

std::optional<GluAfter> glu_after(const Nodes & nodes, int first, int second);

// A node that takes over as a product's output, and the operand that it brings. They come in this order:
//
//     out = (scale product + biases + residual) factor + second residual
struct NodeAfter {
    enum Role { SCALE, BIASES, RESIDUAL, FACTOR, SECOND_RESIDUAL };

    int position;
    Role role;
    const Tensor * operand; // NULL for the factor
    float factor;

    bool is_sum() const { return role == RESIDUAL || role == SECOND_RESIDUAL; }
};

// What a kernel can fold in.
struct Foldable {
    bool scales_any_type; // or else only F8_E4M3
    bool has_biases;      // a matvec needs none: those of one token are a residual
    NodeAfter::Role last;
};

// As many of those as follow the product at `position`.
std::vector<NodeAfter> nodes_after(const Nodes & nodes, int position, Foldable foldable);

// The same for any node, from one of the last three roles on.
std::vector<NodeAfter> sums_after(const Nodes & nodes, int position, NodeAfter::Role first);

// Has the epilogue do that node's work, and write its result.
void fold(matmul::Epilogue & epilogue, const Nodes & nodes, const NodeAfter & node);

} // namespace ssd::patterns
