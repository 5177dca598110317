// The router's proof. It throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/moe/router/plan.h"

namespace ssd::router {

void prove(graph::Target & target, const Problem & problem, const Plan & plan);

} // namespace ssd::router
