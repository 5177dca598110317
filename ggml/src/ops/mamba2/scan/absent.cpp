// kernels.h for a build without CUDA.

#include "ops/mamba2/scan/kernels.h"
#include "runtime/gpu.h"

namespace ssd::cuda {

void require(const ScanPlan &, int) { refuse_without_cuda(); }
void scan(const ScanProblem &, const ScanPlan &, void *, int, void *) { refuse_without_cuda(); }

} // namespace ssd::cuda
