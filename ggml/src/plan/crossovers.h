// From how many tokens our projections beat the host's. Hopper's are built in. For any card, `ggml-ssd tune` measures
// them and writes a file, which comes first; docs/commands.md gives its format.

#pragma once

#include "common/projection_problem.h"
#include "ggml-ssd.h"

#include <map>
#include <string>

namespace ssd::projection {

class Crossovers {
  public:
    // `text` is the card's file, or empty. A line that cannot be read is named in a warning and skipped.
    Crossovers(const std::string & text, const std::string & origin, const ggml_ssd_device & device);

    // Why the host should keep this product, or NULL. With `fp8` the user has asked for it, so no measurement is
    // needed.
    const char * obstacle(const WeightFormat & format, bool fp8, int64_t n_row, int64_t n_column,
                          int64_t n_token) const;

  private:
    std::map<WeightType, int> least_tokens; // 0 where ours never win
};

// Those of the card with this name. Its file is read once.
const Crossovers & crossovers(const std::string & name, const ggml_ssd_device & device);

} // namespace ssd::projection
