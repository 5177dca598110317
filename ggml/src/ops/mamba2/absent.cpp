// Each kernels.h for a build without CUDA.

#include "ops/mamba2/scan/kernels.h"
#include "ops/mamba2/short_mixer/kernels.h"
#include "runtime/gpu.h"

namespace ssd::cuda {

void require(const ScanPlan &, int) { refuse_without_cuda(); }
void scan(const ScanProblem &, const ScanPlan &, void *, int, void *) { refuse_without_cuda(); }

} // namespace ssd::cuda

namespace ssd::short_mixer {

void mix(const Problem &, const Plan &, void *, unsigned *, int, void *) { cuda::refuse_without_cuda(); }

} // namespace ssd::short_mixer
