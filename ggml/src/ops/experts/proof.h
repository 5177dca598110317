// The proof of a prompt's experts. It throws a Mismatch where their kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/experts/plan.h"

#include <vector>

namespace ssd::experts {

// `products` are those of one take, in order.
void prove(graph::Target & target, const Plan & plan, const std::vector<GroupedProduct> & products, bool is_summed);

} // namespace ssd::experts
