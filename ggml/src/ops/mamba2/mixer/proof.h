// The proof of a mixer's last step. It throws a Mismatch where the kernel is wrong.

#pragma once

#include "graph/target.h"
#include "recurrent/finish.h"

namespace ssd::mixer {

void prove(graph::Target & target, const FinishProblem & problem);

} // namespace ssd::mixer
