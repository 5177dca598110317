// The launcher that decode and prefill attention share. It throws an Error when it fails.

#pragma once

#include "ops/attention/preparation.h"

namespace ssd::cuda {

// Writes the new rows of both caches. If q changes it goes to `room`, of room_for_q(). Returns where q then lies.
ggml_ssd_heads prepare(const AttentionProblem & problem, const ssd::attention::Preparation & preparation, void * room,
                       bool dependent_launch, int ordinal, void * stream);

} // namespace ssd::cuda
