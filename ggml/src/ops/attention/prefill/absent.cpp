// kernels.h for a build without CUDA.

#include "ops/attention/prefill/kernels.h"
#include "runtime/gpu.h"

namespace ssd::prefill_attention {

void classify(const Problem &, const Plan &, void *, int, void *) { cuda::refuse_without_cuda(); }
void attend(const Problem &, const Plan &, void *, void *, int, void *) { cuda::refuse_without_cuda(); }

} // namespace ssd::prefill_attention
