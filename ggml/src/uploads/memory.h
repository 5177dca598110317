// How much memory this process may have, as Linux tells it.

#pragma once

#include "uploads/policy.h"

#include <string>

namespace ssd::uploads {

// From /proc and /sys under `root`. Where they say nothing, there is no limit and nothing to spare.
Memory read_memory(const std::string & root);

} // namespace ssd::uploads
