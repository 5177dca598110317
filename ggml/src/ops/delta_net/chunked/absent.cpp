// kernels.h for a build without CUDA.

#include "ops/delta_net/chunked/kernels.h"
#include "runtime/gpu.h"

namespace ssd::delta_net::chunked {

void run(const Problem &, const Plan &, void *, int, void *) { cuda::refuse_without_cuda(); }

} // namespace ssd::delta_net::chunked
