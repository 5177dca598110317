// Decode attention's launcher. It throws an Error when it fails.

#pragma once

#include "ops/attention/decode/plan.h"

#include <optional>

namespace ssd::cuda {

// The plan must have been made for the `preparation`, or for none.
void attend(const AttentionProblem & problem, const ssd::attention::Plan & plan, void * scratch, int ordinal,
            void * stream, std::optional<CacheTypes> quantized = {},
            const ssd::attention::Preparation * preparation = nullptr);

} // namespace ssd::cuda
