// The proofs of the chunked kernels and of the short mixer. Each throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/delta_net/chunked/plan.h"
#include "ops/delta_net/short_delta_net/plan.h"

namespace ssd::delta_net {
void prove(graph::Target & target, const Problem & problem, const chunked::Plan & plan);
} // namespace ssd::delta_net

namespace ssd::short_delta_net {
void prove(graph::Target & target, const Problem & problem, const Plan & plan);
} // namespace ssd::short_delta_net
