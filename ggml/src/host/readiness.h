// Which rules can take work on a card as things stand, for the start line and for `doctor`. It decides nothing.

#pragma once

#include "host/abi.h"
#include "runtime/listed_card.h"
#include "runtime/tuning.h"

namespace ssd::host {

struct Readiness {
    std::vector<std::string> rules;
    std::vector<std::string> untuned; // those that only wait for a tuning record
};

const TuningRecord & record_of(const Abi & abi, const ListedCard & card);

// For any of these cards, or for the CPU if there are none.
Readiness readiness(const Abi & abi, const std::vector<ListedCard> & cards);

} // namespace ssd::host
