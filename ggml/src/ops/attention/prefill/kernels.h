// Prefill attention's launchers. Each throws an Error when it fails.

#pragma once

#include "ops/attention/prefill/plan.h"

namespace ssd::prefill_attention {

// Writes the digest of the mask and of kv_rows to `kept`.
void classify(const Problem & problem, const Plan & plan, void * kept, int ordinal, void * stream);

// The plan must have been made for the `preparation`, which may be NULL.
void attend(const Problem & problem, const Plan & plan, const ssd::attention::Preparation * preparation, void * kept,
            void * scratch, int ordinal, void * stream);

} // namespace ssd::prefill_attention
