// What a node asks of weights that the host uploads for it.

#pragma once

#include "graph/ggml.h"

#include <cmath>

namespace ssd::host {

// As the host's CUDA backend counts it, when it decides whether to take a node whose weights are on the CPU.
inline int64_t batch_of(const graph::Vocabulary & words, const graph::Tensor & node) {
    const std::string_view op = size_t(node.op) < words.ops.size() ? words.ops[node.op] : "";
    return op == "GET_ROWS"                     ? 0
           : op == "MUL_MAT"                    ? node.ne[1]
           : op == "MUL_MAT_ID" || op == "ROPE" ? node.ne[2]
                                                : node.ne[1] * node.ne[2] * node.ne[3];
}

// Infinite unless the weights are the node's experts, of which the host uploads only those in use.
inline double tokens_of_expert(const graph::Vocabulary & words, const graph::Tensor & node,
                               const graph::Tensor & weights) {
    const bool are_experts = node.op == words.number_of("MUL_MAT_ID") && node.src[0] == &weights;
    return are_experts ? double(node.ne[1] * node.ne[2]) / weights.ne[2] : INFINITY;
}

} // namespace ssd::host
