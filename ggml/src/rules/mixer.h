// The rule for a whole Mamba-2 mixer: everything between its input and output projections.

#pragma once

#include "common/projection_problem.h"
#include "rules/rules.h"

namespace ssd::rules {

// The mixer around the scan at `position`, with no node before `first_free`. Throws a Mismatch or an Error to decline.
// With `handed`, it leaves its norm undone, and describes it there for the projection that runs next.
Take take_mixer(const Nodes & nodes, int position, int first_free, Target & target, Activations * handed = nullptr);

} // namespace ssd::rules
