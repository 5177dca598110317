// Recognises llama.cpp's router, whose nodes follow one another:
//
//     scores = [sigmoid or soft_max] (mul_mat(weights, x) [+ bias])
//     order  = argsort(scores [+ bias])
//     chosen = [soft_max] get_rows(scores, the first of order)
//     out    = chosen [/ clamp or offset of sum_rows(chosen)] [* scale]

#pragma once

#include "graph/nodes.h"
#include "ops/moe/router/problem.h"

namespace ssd::router {

using namespace graph;

struct Match {
    Problem problem;            // with no norm
    std::vector<int> positions; // ascending. The last holds `out`.
    int at_order;
    std::vector<const Tensor *> constants;
};

// Whether a sort comes so soon after the product at `position` that this is a router.
bool is_router(const Nodes & nodes, int position);

// Throws a Mismatch for a router of another form.
Match match_router(const Nodes & nodes, int position);

} // namespace ssd::router
