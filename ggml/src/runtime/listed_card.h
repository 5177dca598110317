// A card as it is known before CUDA has a context on it.

#pragma once

#include "runtime/card.h"

#include <string>
#include <vector>

namespace ssd {

struct ListedCard {
    std::string name;
    Card facts;
};

// The one that GGML_SSD_EXPLAIN describes. It throws an Error if that cannot be read.
ListedCard described_card();

namespace cuda {

// It makes no context, so it works out from the build's architectures the compute capability that device_facts() would
// give. That is 0 where the build has no code for the card, and it is the only fact that is filled in.
std::vector<ListedCard> list_cards();

} // namespace cuda
} // namespace ssd
