// kernels.h for a build without CUDA.

#include "ops/sampler/kernels.h"
#include "runtime/gpu.h"

namespace ssd::sampler {

void sample(const Problem &, const Plan &, void *, int, void *) { cuda::refuse_without_cuda(); }

} // namespace ssd::sampler
