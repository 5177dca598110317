// kernels.h for a build without CUDA.

#include "ops/moe/router/kernels.h"
#include "runtime/gpu.h"

namespace ssd::router {

void route(const Problem &, const Plan &, void *, int, void *) { cuda::refuse_without_cuda(); }
void find_logits(const Problem &, const Plan &, float *, int, void *) { cuda::refuse_without_cuda(); }

} // namespace ssd::router
