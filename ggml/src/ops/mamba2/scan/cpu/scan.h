// The scan on the CPU.

#pragma once

#include "ops/mamba2/scan/problem.h"

namespace ssd::cpu {

// Computes one thread's share. The shares are independent. `scratch` is sized by a plan for n_thread processors.
// A mixer's history has been staged in it.
void scan(const ScanProblem & problem, void * scratch, int thread, int n_thread);

// Stages one thread's share of that history, and stores the next.
void start_mixer(const ScanProblem & problem, void * scratch, int thread, int n_thread);

} // namespace ssd::cpu
