// Each kernels.h for a build without CUDA.

#include "ops/attention/decode/kernels.h"
#include "ops/attention/kernels.h"
#include "ops/attention/prefill/kernels.h"
#include "runtime/gpu.h"

namespace ssd::cuda {

void attend(const AttentionProblem &, const attention::Plan &, void *, int, void *, std::optional<CacheTypes>,
            const attention::Preparation *) {
    refuse_without_cuda();
}

ggml_ssd_heads prepare(const AttentionProblem &, const attention::Preparation &, void *, bool, int, void *) {
    refuse_without_cuda();
}

} // namespace ssd::cuda

namespace ssd::prefill_attention {

void classify(const Problem &, const Plan &, void *, int, void *) { cuda::refuse_without_cuda(); }
void attend(const Problem &, const Plan &, const attention::Preparation *, void *, void *, int, void *) {
    cuda::refuse_without_cuda();
}

} // namespace ssd::prefill_attention
