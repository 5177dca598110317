// The indexer's functions of ggml-ssd.h.

#include "ops/indexer/kernels.h"
#include "runtime/arguments.h"
#include "runtime/gpu.h"

using namespace ssd;
using namespace ssd::api;

namespace {

void check_arguments(const IndexProblem & p) {
    require_range("n_page", p.n_page, 0, INT32_MAX);
    check_pointer("q", p.q, 16, p.n_token > 0);
    check_pointer("keys", p.keys, 16, p.n_page > 0);
    check_pointer("cu_queries", p.cu_queries, 4, true);
    check_pointer("lengths", p.lengths, 4, true);
    check_pointer("page_table", p.page_table, 4, p.max_keys > 0);
    check_pointer("scores", p.scores, 4, false);
    check_pointer("selected", p.selected, 4, !p.scores && p.n_token > 0);
    check_pointer("fault", p.fault, 4, true);
    reject_if(p.scores && p.score_pitch < p.max_pages(), "score_pitch: %lld is under the %d pages of max_keys",
              (long long)p.score_pitch, p.max_pages());
}

} // namespace

ggml_ssd_status ggml_ssd_plan_index(const ggml_ssd_index_params * params, int run_pages, const ggml_ssd_device * device,
                                    ggml_ssd_index_plan * plan) {
    return guarded([&] {
        const IndexProblem problem(required("params", params));
        const indexer::Plan chosen = indexer::plan(problem, run_pages, required("device", device));
        required("plan", plan) = {chosen.run_pages, chosen.n_block, chosen.scratch_bytes, {}};
        set_text(*plan, indexer::describe(problem.n_row(), problem.max_pages(), chosen));
    });
}

ggml_ssd_status ggml_ssd_index_cuda(const ggml_ssd_index_params * params, const ggml_ssd_index_plan * plan,
                                    void * scratch, int64_t scratch_bytes, int ordinal, void * stream) {
    return guarded([&] {
        const IndexProblem problem(required("params", params));
        require_range("plan.n_block", required("plan", plan).n_block, 1);
        indexer::Plan chosen = indexer::plan(problem, plan->run_pages, cuda::device_facts(ordinal));
        chosen.n_block = plan->n_block;
        check_arguments(problem);
        check_scratch(scratch, scratch_bytes, chosen.scratch_bytes);
        cuda::index_pages(problem, chosen, scratch, ordinal, stream);
    });
}
