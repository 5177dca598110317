// Each kernels.h for a build without CUDA.

#include "ops/attention/decode/kernels.h"
#include "ops/attention/prefill/kernels.h"
#include "runtime/gpu.h"

namespace ssd::cuda {

void attend(const AttentionProblem &, const attention::Plan &, void *, int, void *, std::optional<CacheTypes>) {
    refuse_without_cuda();
}

} // namespace ssd::cuda

namespace ssd::prefill_attention {

void classify(const Problem &, const Plan &, void *, int, void *) { cuda::refuse_without_cuda(); }
void attend(const Problem &, const Plan &, void *, void *, int, void *) { cuda::refuse_without_cuda(); }

} // namespace ssd::prefill_attention
