// How the rule for routers has skinny experts take the router too.

#pragma once

#include "graph/rule.h"
#include "ops/moe/router/pattern.h"

namespace ssd::skinny_experts {

// The router and the whole block after it, with no count or saving for the router yet. Empty where others read what the
// router makes, or the block's products cannot choose. `norm` has the positions of the nodes before it that it folds
// in.
std::optional<graph::Take> take_with_router(const graph::Survey & survey, const router::Match & router,
                                            const std::vector<int> & norm);

} // namespace ssd::skinny_experts
