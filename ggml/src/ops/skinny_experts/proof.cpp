#include "ops/skinny_experts/proof.h"

#include "ops/experts/sample.h"
#include "ops/skinny_experts/kernels.h"

namespace ssd::skinny_experts {

void prove(graph::Target & target, const Problem & real, const Plan & chosen) {
    const char * const type = weight_format(int(real.stages[0].type))->name;
    target.prove({"skinny_experts", chosen.path(), type, {experts::form_of(real.stages)}}, [&](graph::Rig & rig) {
        const experts::SampleBlock block(rig, real.stages, chosen.stages[0].matvec ? 2 : 9, real.is_block());
        const Problem p{block.routing, block.tokens, block.stages, block.router_weights,
                        rig.output(block.exact.size())};
        const Plan small = plan(p, target.card());
        const graph::Resources r = rig.resources(small.scratch_bytes);
        cuda::run_skinny_experts(p, small, r.scratch, r.ordinal, r.stream);
        rig.compare(p.out, block.exact);
    });
}

} // namespace ssd::skinny_experts
