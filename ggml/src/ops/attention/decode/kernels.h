// Decode attention's launcher. It throws an Error when it fails.

#pragma once

#include "ops/attention/decode/plan.h"

#include <optional>

namespace ssd::cuda {

void attend(const AttentionProblem & problem, const ssd::attention::Plan & plan, void * scratch, int ordinal,
            void * stream, std::optional<CacheTypes> quantized = {});

} // namespace ssd::cuda
