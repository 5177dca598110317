#include "ops/attention/proofs.h"

#include "ops/attention/decode/kernels.h"
#include "ops/attention/sample.h"

namespace ssd::attention {

void prove(graph::Target & target, const AttentionProblem & real, const Plan & chosen, CacheTypes types) {
    const WeightFormat & keys = *weight_format(int(types.k));
    const graph::Kernel kernel{"decode_attention", "split-kv", keys.name, {chosen.tile_rows, form_of(real, types)}};
    target.prove(kernel, [&](graph::Rig & rig) {
        const Sample sample(rig, real, ring::DIM, types, chosen.tile_rows / 2 - 1);
        const Plan small = plan(sample.problem, {2, nullptr}, target.card());
        const graph::Resources r = rig.resources(small.scratch_bytes);
        cuda::attend(sample.problem, small, r.scratch, r.ordinal, r.stream,
                     keys.is_quantized() ? std::optional(types) : std::nullopt);
        rig.compare(static_cast<float *>(sample.problem.out.data), sample.exact);
    });
}

} // namespace ssd::attention
