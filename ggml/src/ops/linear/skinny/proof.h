// The proof of a skinny product. It throws a Mismatch where its kernel is wrong.

#pragma once

#include "graph/target.h"
#include "matmul/plan.h"

namespace ssd::skinny {

void prove(graph::Target & target, const matmul::Problem & problem, const matmul::Plan & plan);

} // namespace ssd::skinny
