// What the rule for a prompt's experts shares with that for skinny experts.

#pragma once

#include "graph/patterns/products.h"

namespace ssd::experts {

// As projection::leaves_to_skinny(), for GGML_SSD_EXPERTS.
bool leaves_to_skinny(int64_t n_token);

// Whether skinny experts, and so their router, gain. They decode an expert again for each eight of its tokens.
inline bool are_skinny(int64_t n_token, int64_t n_used, int64_t n_expert) {
    return n_token <= patterns::DECODE_TOKENS || n_token * n_used <= 2 * n_expert;
}

constexpr const char * TOO_MANY_TOKENS = "its experts have more than two tokens each";

} // namespace ssd::experts
