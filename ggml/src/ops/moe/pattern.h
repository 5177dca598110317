// Recognises llama.cpp's routed block by its edges:
//
//     stage  = mul_mat_id(weights, rows, ids) [* get_rows(repeat(scales), ids)] [+ biases[ids]]
//     hidden = sqr(relu(stage)), or glu(stage, stage), or the glu of a stage's two halves
//     out    = the sum over its slots of stage(hidden) * the router's weights

#pragma once

#include "graph/patterns/products.h"

#include <optional>

namespace ssd::moe {

using namespace patterns;
using matmul::Activations, matmul::Output, matmul::Routing;

enum Operand { WEIGHTS, ROWS, IDS, OPERANDS };

// Nodes, of which the last holds the result.
struct Chain {
    std::vector<int> positions;

    int last() const { return positions.back(); }
};

struct Stage : Chain {
    const Tensor * product;
    matmul::Problem problem;               // with no routing, activations or codebook yet
    std::vector<const Tensor *> constants; // the weights, scales and biases
};

// From the first products to the rows that the down stage reads.
struct Hidden : Chain {
    std::vector<Stage> stages;
    std::vector<matmul::Problem> products; // like a stage's, with their outputs
};

struct Sum : Chain {
    const Tensor * router_weights;
};

// The function of a GLU whose operands are its gate and its `up`.
std::optional<matmul::Glu> split_glu_of(const Nodes & nodes, const Tensor & node);

// These throw a Mismatch for a MUL_MAT_ID whose operands the kernels cannot read.
Routing routing_of(const Tensor & product);
Activations input_of(const Tensor & product);
Stage bare_stage(const Nodes & nodes, int position);

// The same with the scale and the bias that follow it.
Stage whole_stage(const Nodes & nodes, int position);

std::optional<Hidden> hidden_after(const Nodes & nodes, const Stage & stage);
// The MUL_MAT_ID that multiplies those rows by the same choice of experts, or NULL.
const Tensor * down_after(const Nodes & nodes, const Hidden & hidden);
std::optional<Sum> sum_after(const Nodes & nodes, const Stage & stage);

} // namespace ssd::moe
