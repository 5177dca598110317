#include "ops/delta_net/proofs.h"

#include "ops/delta_net/sample.h"
#include "ops/delta_net/short_delta_net/kernels.h"

namespace ssd::short_delta_net {

using namespace graph;

void prove(Target & target, const Problem & real, const Plan & chosen) {
    const int count = tile_tokens(real.mixer.n_token);
    const Kernel kernel{"short_delta_net",
                        "recurrent",
                        "",
                        {chosen.block_channels, delta_net::form_of(real.mixer), count, real.is_lone()}};
    target.prove(kernel, [&](Rig & rig) {
        rig.tolerance = 1e-8; // it is all in F32, and its norms would hide much of an error of scale
        const delta_net::Sample sample(rig, real.mixer, real.is_lone() ? 1 : 2, count == LONG_TILE ? count + 3 : count);
        Problem p{sample.problem};
        p.lone_output = real.is_lone() ? rig.output(2 * p.d_inner()) : nullptr;
        const Plan small = plan(p, target.card(), chosen.block_channels);
        const Resources r = rig.resources(small.scratch_bytes);
        mix(p, small, r.scratch, r.ticket, r.ordinal, r.stream);

        std::vector<float> output = rig.read(p.is_lone() ? p.lone_output : p.mixer.norm.out.data, sample.output.size());
        if (p.is_lone()) {
            normalise(output, HEAD_DIM, p.mixer.norm.epsilon, rig.read(p.lone_output + p.d_inner(), p.d_inner()));
        }
        rig.hold(output, sample.output);
        sample.compare_caches(rig);
    });
}

} // namespace ssd::short_delta_net
