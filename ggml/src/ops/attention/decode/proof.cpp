#include "ops/attention/proofs.h"

#include "ops/attention/decode/kernels.h"
#include "ops/attention/sample.h"

namespace ssd::attention {

void prove(graph::Target & target, const AttentionProblem & real, const Plan & chosen, CacheTypes types,
           const Preparation * preparation) {
    const WeightFormat & keys = *weight_format(int(types.k));
    const graph::Kernel kernel{"decode_attention",
                               path_name(preparation),
                               keys.name,
                               {chosen.tile_rows, form_of(real, types, preparation), real.dim,
                                graph::bits_of(chosen.prepares_inline, chosen.is_resident)}};
    target.prove(kernel, [&](graph::Rig & rig) {
        const int n_query = 3, n_head = chosen.tile_rows / 4; // which need that tile
        Sample sample(rig, real, types, preparation, n_query, n_head);
        sample.preparation.is_settled = chosen.is_resident;
        const Preparation * const prepared = preparation ? &sample.preparation : nullptr;
        Plan small = plan(sample.problem, {2, nullptr}, target.card(), prepared);
        small.prepares_inline = chosen.prepares_inline;
        const graph::Resources r = rig.resources(small.scratch_bytes + room_for_q(sample.problem, prepared));
        cuda::attend(sample.problem, small, r.scratch, r.ordinal, r.stream,
                     keys.is_quantized() ? std::optional(types) : std::nullopt, prepared);
        rig.compare(static_cast<float *>(sample.problem.out.data), sample.exact);
    });
}

} // namespace ssd::attention
