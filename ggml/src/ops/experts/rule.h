// What the rule for a prompt's experts shares with that for skinny experts.

#pragma once

#include <cstdint>

namespace ssd::experts {

// As projection::leaves_to_skinny(), for GGML_SSD_EXPERTS.
bool leaves_to_skinny(int64_t n_token);

} // namespace ssd::experts
