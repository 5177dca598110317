// The short mixer's proof. It throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/delta_net/short_delta_net/plan.h"

namespace ssd::short_delta_net {

void prove(graph::Target & target, const Problem & problem, const Plan & plan);

} // namespace ssd::short_delta_net
