#include "ops/moe/proofs.h"

#include "ops/moe/sample.h"
#include "ops/moe/skinny_experts/kernels.h"

namespace ssd::skinny_experts {

void prove(graph::Target & target, const Problem & real, const Plan & chosen) {
    const char * const type = real.stages[0].weights.format().name;
    const matmul::Path path = chosen.stages[0].path;
    target.prove({"skinny_experts", path_name(path), type, {moe::form_of(real.stages)}}, [&](graph::Rig & rig) {
        const moe::SampleBlock block(rig, real.stages, path == matmul::Path::MATVEC ? 2 : 9, real.is_block());
        const Problem p{block.routing, block.tokens, block.stages, rig.output(block.exact.size())};
        const Plan small = plan(p, target.card());
        const graph::Resources r = rig.resources(small.scratch_bytes);
        run(p, small, {r.scratch, r.ticket, r.ordinal, r.stream});
        rig.compare(p.out, block.exact);
    });
}

} // namespace ssd::skinny_experts
