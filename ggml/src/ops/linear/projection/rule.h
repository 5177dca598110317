// What the rule for a prompt's products shares with that for skinny ones.

#pragma once

#include <cstdint>

namespace ssd::projection {

// Whether GGML_SSD_PROJECTION leaves a product to the skinny rule's default. `off` leaves it none, and a value that
// forces a path only those of a decode.
bool leaves_to_skinny(int64_t n_token);

} // namespace ssd::projection
