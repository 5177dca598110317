// The short mixer's proof. It throws a Mismatch where its kernels are wrong.

#pragma once

#include "graph/target.h"
#include "ops/mamba2/short_mixer/problem.h"

namespace ssd::short_mixer {

void prove(graph::Target & target, const Problem & problem);

} // namespace ssd::short_mixer
