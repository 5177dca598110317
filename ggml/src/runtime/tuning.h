// A card's tuning record: what `ggml-ssd tune` has found on it, from the files that are nearest to these libraries.
// docs/internals/formats.md says which those are.

#pragma once

#include "runtime/card.h"
#include "runtime/tuning_file.h"

namespace ssd {

// Whose record it is.
struct Tuned {
    std::string card;
    std::string library; // its version
    Card facts;          // with the compute capability that the card's kernels were built for
    std::string host;    // its version
};

// What a file was measured with, from the nearest to the furthest.
enum class Origin { THESE_LIBRARIES, OTHER_HOST, OTHER_BUILD };

struct TuningRecord {
    Findings findings;
    std::vector<std::string> files;          // that the findings come from, the nearest first
    Origin origin = Origin::THESE_LIBRARIES; // of the rule whose latest word is the furthest
    bool knows_this_build = false;           // with any host
};

// The program of which an old record knows only another version. NULL for a record that is not old.
const char * outdated_by(const TuningRecord & record);

// It is read once, and has no findings if there is no file.
const TuningRecord & tuning_record(const Tuned & tuned, IsKnown is_known);

} // namespace ssd
