// What follows a recurrence.

#pragma once

#include "recurrent/finish.h"
#include "runtime/chain.h"

namespace ssd::cpu {

// Each call does one thread's part.
void finish_mixer(const FinishProblem & problem, int thread, int n_thread);

} // namespace ssd::cpu

namespace ssd::cuda {

// Each throws an Error when it fails.
void finish_mixer(const FinishProblem & problem, int ordinal, void * stream);
void commit_mixer(const CommitProblem & problem, const Link & link, int ordinal, void * stream);

} // namespace ssd::cuda
