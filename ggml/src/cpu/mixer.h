// The steps of a mixer before and after its scan, on the CPU. Each call computes one thread's share.

#pragma once

#include "common/finish_problem.h"
#include "common/scan_problem.h"

namespace ssd::cpu {

void start_mixer(const ScanProblem & problem, void * scratch, int thread, int n_thread);
void finish_mixer(const FinishProblem & problem, int thread, int n_thread);

} // namespace ssd::cpu
