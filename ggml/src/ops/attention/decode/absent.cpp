// kernels.h for a build without CUDA.

#include "ops/attention/decode/kernels.h"
#include "runtime/gpu.h"

namespace ssd::cuda {

void attend(const AttentionProblem &, const attention::Plan &, void *, int, void *, std::optional<CacheTypes>) {
    refuse_without_cuda();
}

} // namespace ssd::cuda
