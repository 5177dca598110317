// The rule for a whole Mamba-2 mixer: everything between its input and output projections.

#pragma once

#include "rules/rules.h"

namespace ssd::rules {

// The mixer around the scan at `position`, with no node before `first_free`. Throws a Mismatch or an Error to decline.
Take take_mixer(const Nodes & nodes, int position, int first_free, Target & target);

} // namespace ssd::rules
