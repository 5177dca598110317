#include "common/history.h"
#include "cuda/fused/launch.cuh"
#include "cuda/paths.h"

namespace ssd::cuda::fused {
namespace {

template <int D_STATE>
void run_segments(const ScanProblem & problem, const ScanPlan & plan, char * scratch, cudaStream_t stream) {
    const Chunking chunking(problem, CHUNK);
    const Maps maps = plan.fused.form == FusedForm::BOXES ? make_maps(problem) : Maps{};
    char * const flags = scratch + history_bytes(problem);
    for (int begin = 0; begin < chunking.n_number(); begin += plan.segment_chunks) {
        Launch launch{problem,
                      chunking,
                      chunking.segment(begin, plan.segment_chunks),
                      plan.fused,
                      flags + round_up(flag_bytes(problem, plan.segment_chunks), SCRATCH_ALIGNMENT),
                      is_plain(problem.x),
                      is_plain(problem.y),
                      begin == 0 ? history_items(problem) : 0,
                      reinterpret_cast<int *>(flags)};
        if (begin == 0) {
            prepare<D_STATE>(launch, plan.n_term, reinterpret_cast<float *>(scratch), stream);
        }
        launch.problem = with_staged_history(problem, scratch);
        if (begin > 0) {
            prepare<D_STATE>(launch, plan.n_term, nullptr, stream);
        }
        advance<D_STATE>(launch, maps, plan.n_term, stream);
    }
}

} // namespace

void scan(const ScanProblem & problem, const ScanPlan & plan, char * scratch, cudaStream_t stream) {
    const auto run = problem.d_state == 64    ? run_segments<64>
                     : problem.d_state == 96  ? run_segments<96>
                     : problem.d_state == 128 ? run_segments<128>
                                              : run_segments<256>;
    run(problem, plan, scratch, stream);
}

} // namespace ssd::cuda::fused
