// A ROPE node, as a preparation does it.

#pragma once

#include "graph/nodes.h"
#include "ops/attention/preparation.h"

#include <optional>

namespace ssd::attention {

// For a node of [token][head][channel]. Empty if the kernels do not know its form.
std::optional<Rope> rope_of(const graph::Nodes & nodes, const graph::Tensor & node);

bool rotate_alike(const graph::Tensor & a, const graph::Tensor & b);

} // namespace ssd::attention
