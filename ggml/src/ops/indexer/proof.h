// The indexer's proof. It throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/indexer/problem.h"

namespace ssd::indexer {

void prove(graph::Target & target, const MaskedScores & problem);

} // namespace ssd::indexer
