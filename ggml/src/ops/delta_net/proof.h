// The chunked kernels' proof. It throws a Mismatch where they are wrong.

#pragma once

#include "graph/target.h"
#include "ops/delta_net/chunked/plan.h"

namespace ssd::delta_net {

void prove(graph::Target & target, const Problem & problem, const chunked::Plan & plan);

} // namespace ssd::delta_net
