#include "ops/delta_net/proofs.h"

#include "ops/delta_net/chunked/kernels.h"
#include "ops/delta_net/sample.h"

namespace ssd::delta_net {

using namespace graph;

void prove(Target & target, const Problem & real, const chunked::Plan & plan) {
    target.prove({"delta_net", "chunked", "", {plan.n_warp, form_of(real)}}, [&](Rig & rig) {
        constexpr int N_TOKEN = 71; // it ends inside a later chunk
        const Sample sample(rig, real, 1, N_TOKEN);
        const Problem & p = sample.problem;
        const chunked::Plan small = chunked::plan(p, target.card(), plan.n_warp);
        const Resources r = rig.resources(small.scratch_bytes);
        chunked::run(p, small, r.scratch, r.ordinal, r.stream);
        rig.compare(p.norm.weights ? p.norm.out.data : p.out.data, sample.output);
        sample.compare_caches(rig);
    });
}

} // namespace ssd::delta_net
