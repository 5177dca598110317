#include "ops/mamba2/proofs.h"

#include "ops/mamba2/scan/cpu/scan.h"
#include "ops/mamba2/scan/kernels.h"
#include "ops/mamba2/scan/sample.h"

namespace ssd::scan {

using namespace graph;

void prove(Target & target, const ScanProblem & real, const ScanPlan & plan) {
    const int form = int(plan.fused.form) << 8 | plan.fused.n_warp << 4 | plan.fused.bulk_copy;
    const Kernel kernel{
        real.is_mixer() ? "mixer" : "scan", path_name(plan.path), "", {form, plan.n_term, real.d_state}};
    target.prove(kernel, [&](Rig & rig) {
        const Sample sample(rig, real, 1, PROOF_TOKENS);
        const ScanProblem & p = sample.problem;
        const auto precision = plan.n_term == 2 ? GGML_SSD_PRECISION_STRICT : GGML_SSD_PRECISION_FAST;
        ScanPlan small =
            plan_scan(p, {plan.path, precision}, target.is_gpu() ? target.card() : ggml_ssd_device{0, 1, 0});
        const Resources r = rig.resources(small.scratch_bytes);
        if (target.is_gpu()) {
            small.fused = plan.fused;
            small.fused.n_preparer = 0;
            cuda::scan(p, small, r.scratch, r.ordinal, r.stream);
        } else {
            if (p.is_mixer()) {
                cpu::start_mixer(p, r.scratch, 0, 1);
            }
            cpu::scan(p, r.scratch, 0, 1);
        }
        rig.compare(static_cast<float *>(p.y.data), sample.y);
        rig.compare(p.state_out, sample.states);
        if (p.is_mixer()) {
            rig.compare(p.next_history.data, sample.histories);
        }
    });
}

} // namespace ssd::scan
