// The proof of a prompt's experts. It throws a Mismatch where their kernels are wrong.

#pragma once

#include "graph/target.h"
#include "matmul/plan.h"

#include <vector>

namespace ssd::experts {

// `products` are those of one take, in order.
void prove(graph::Target & target, matmul::Path path, const std::vector<matmul::Problem> & products);

} // namespace ssd::experts
