#include "cuda/cublas.h"
#include "cuda/cuda.h"
#include "cuda/launching.h"
#include "cuda/paths.h"
#include "plan/layouts.h"

namespace ssd::cuda {

void require(const ScanPlan & plan, int ordinal) {
    if (plan.path == GGML_SSD_PATH_GEMM) {
        const OnDevice device(ordinal);
        Cublas::require(ordinal);
    }
}

void scan(const ScanProblem & problem, const ScanPlan & plan, void * scratch, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    if (plan.path == GGML_SSD_PATH_FUSED) {
        fused::scan(problem, plan, align_scratch(scratch), static_cast<cudaStream_t>(stream));
    } else {
        gemm::scan(problem, plan, align_scratch(scratch), ordinal, static_cast<cudaStream_t>(stream));
    }
}

} // namespace ssd::cuda
