#pragma once

#include "graph/target.h"

namespace ssd::sampler {

// The kernels have one form, so one small problem with every instruction proves them.
void prove(graph::Target & target);

} // namespace ssd::sampler
