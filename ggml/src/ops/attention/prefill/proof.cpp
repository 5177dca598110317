#include "ops/attention/proofs.h"

#include "ops/attention/prefill/kernels.h"
#include "ops/attention/sample.h"

namespace ssd::prefill_attention {

void prove(graph::Target & target, const Problem & real, const Plan & chosen,
           const attention::Preparation * preparation) {
    const graph::Kernel kernel{
        "prefill_attention",
        preparation ? "prepare+wgmma" : "wgmma",
        weight_format(int(real.types.k))->name,
        {real.dim, attention::form_of(real, real.types, preparation), chosen.n_split > 1, chosen.expands}};
    target.prove(kernel, [&](graph::Rig & rig) {
        const int n_query = chosen.expands ? 4 * tile_rows(real.dim) : tile_rows(real.dim) / 2 + 7; // each has two rows
        const attention::Sample sample(rig, real, real.types, preparation, n_query, 2);
        const Problem p{sample.problem, real.types};
        const attention::Preparation * const prepared = preparation ? &sample.preparation : nullptr;
        const Plan small = plan(p, target.card(), prepared, chosen.n_split > 1 ? 2 : 1);
        const graph::Resources r = rig.resources(small.scratch_bytes, small.kept_bytes);
        classify(p, small, r.kept, r.ordinal, r.stream);
        attend(p, small, prepared, r.kept, r.scratch, r.ordinal, r.stream);
        rig.compare(static_cast<float *>(p.out.data), sample.exact);
    });
}

} // namespace ssd::prefill_attention
