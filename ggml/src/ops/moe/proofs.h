// The proofs of experts and their router. Each throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "matmul/plan.h"
#include "ops/moe/router/plan.h"
#include "ops/moe/skinny_experts/plan.h"

#include <vector>

namespace ssd::experts {
// `products` are the routed ones of one take, in order, and `last` is the last one's plan.
void prove(graph::Target & target, const matmul::Plan & last, const std::vector<matmul::Problem> & products,
           const moe::SharedExpert & shared);
} // namespace ssd::experts

namespace ssd::router {
void prove(graph::Target & target, const Problem & problem, const Plan & plan);
} // namespace ssd::router

namespace ssd::skinny_experts {
void prove(graph::Target & target, const Problem & problem, const Plan & plan);
} // namespace ssd::skinny_experts
