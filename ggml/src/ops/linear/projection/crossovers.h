// From how many tokens our projections beat the host's. Pure. Hopper's are built in, and a tuning record comes first.

#pragma once

#include "runtime/tuning_file.h"
#include "weights/types.h"

namespace ssd::projection {

// Why the host should keep this product, or NULL. With `fp8` the user has asked for it, so no measurement is needed.
// Where `tuned` is NULL, Hopper's figures stand.
const char * why_no_gain(const WeightFormat & format, bool fp8, int64_t n_token, const Finding * tuned);

// The same for a product that would have a cut in the graph and a conversion to itself.
const char * why_too_small(int64_t n_row, int64_t n_column, int64_t n_token);

constexpr int64_t LEAST_WEIGHTS_APART = 1 << 25; // to leave the path of the product before

} // namespace ssd::projection
