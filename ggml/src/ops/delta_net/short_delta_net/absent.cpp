// kernels.h for a build without CUDA.

#include "ops/delta_net/short_delta_net/kernels.h"
#include "runtime/gpu.h"

namespace ssd::short_delta_net {

void mix(const Problem &, const Plan &, void *, unsigned *, int, void *) { cuda::refuse_without_cuda(); }

} // namespace ssd::short_delta_net
