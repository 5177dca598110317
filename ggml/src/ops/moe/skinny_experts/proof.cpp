#include "ops/moe/proofs.h"

#include "ops/moe/sample.h"
#include "ops/moe/skinny_experts/kernels.h"

namespace ssd::skinny_experts {

void prove(graph::Target & target, const Problem & real, const Plan & chosen) {
    const char * const type = real.stages[0].weights.format().name;
    const moe::SampleRouter router{real.logits ? &*real.logits : nullptr, real.routing, real.input};
    const graph::Kernel kernel{"skinny_experts",
                               path_name(chosen.path),
                               type,
                               {samples::form_of(real.stages), form_of(real.shared), router.form()}};
    target.prove(kernel, [&](graph::Rig & rig) {
        const int n_token = chosen.path == matmul::Path::MATVEC ? 2 : 9;
        const moe::SampleBlock block(rig, real.stages, real.shared, n_token, real.is_block(), router);
        const Problem p{block.routing, block.tokens, block.stages, block.shared, block.logits};
        const Plan small = plan(p, target.card(), chosen.path);
        const graph::Resources r = rig.resources(small.scratch_bytes);
        run(p, small, {r.scratch, r.ticket, r.ordinal, r.stream});
        rig.compare(p.stages.back().epilogue.out, block.exact);
    });
}

} // namespace ssd::skinny_experts
