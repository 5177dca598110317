// Starts a scan on the path that its plan names.

#include "ops/mamba2/scan/cuda/paths.h"
#include "ops/mamba2/scan/kernels.h"
#include "runtime/cuda/cublas.h"
#include "runtime/cuda/launching.h"
#include "runtime/scratch.h"

namespace ssd::cuda {

void require(const ScanPlan & plan, int ordinal) {
    if (plan.path == GGML_SSD_PATH_GEMM) {
        const OnDevice device(ordinal);
        Cublas::require(ordinal);
    }
}

void scan(const ScanProblem & problem, const ScanPlan & plan, void * scratch, int ordinal, void * queue) {
    const OnDevice device(ordinal);
    const auto stream = static_cast<cudaStream_t>(queue);
    zero_padding(problem, stream);
    if (plan.path == GGML_SSD_PATH_GEMM) {
        return gemm::scan(problem, plan, align_scratch(scratch), ordinal, stream);
    }
    const auto run = problem.d_state == 64    ? fused::scan<64>
                     : problem.d_state == 96  ? fused::scan<96>
                     : problem.d_state == 128 ? fused::scan<128>
                                              : fused::scan<256>;
    run(problem, plan, align_scratch(scratch), stream);
}

} // namespace ssd::cuda
