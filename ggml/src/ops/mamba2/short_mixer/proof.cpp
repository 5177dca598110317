#include "ops/mamba2/proofs.h"

#include "ops/mamba2/scan/sample.h"
#include "ops/mamba2/short_mixer/kernels.h"

namespace ssd::short_mixer {

using namespace graph;

void prove(Target & target, const Problem & real) {
    const int form = bits_of(real.is_lone(), real.has_one_token(), real.norms_last, real.finish.weights);
    const int count = tile_tokens(real.scan.d_state, real.scan.n_token);
    const int n_token = real.has_one_token() ? 1 : real.scan.n_token > MIDDLE_TILE ? LONG_TILE + 3 : count;
    const Kernel kernel{"short_mixer", "recurrent", "", {real.scan.d_state, real.scan.head_dim, n_token, form}};
    target.prove(kernel, [&](Rig & rig) {
        const int n_seq = real.is_lone() ? 1 : 2;
        scan::Sample sample(rig, real.scan, n_seq, n_token);
        Problem p{{}, sample.problem, {}};
        float *const y = static_cast<float *>(p.scan.y.data), *const cache = const_cast<float *>(p.scan.state_in);
        const std::vector<float> weights = rig.random(p.d_inner(), 0.5, 2);
        const int64_t n_state = sample.states.size();
        p.finish = {nullptr,
                    y,
                    real.finish.weights ? rig.place(weights) : nullptr,
                    real.finish.epsilon,
                    n_seq * p.scan.n_token,
                    1,
                    p.d_inner(),
                    p.scan.state_out,
                    cache,
                    n_state,
                    n_state,
                    1};
        p.scan.ids = rig.place(std::vector<int32_t>{0, 1});
        p.n_history_row = p.snapshot_rows = n_seq;
        p.norms_last = real.norms_last;
        p.lone_output = real.is_lone() ? y : nullptr;
        const Plan small = plan(p, target.card());
        const Resources r = rig.resources(small.scratch_bytes);
        mix(p, small, r.scratch, r.ticket, r.ordinal, r.stream);

        if (p.finish.weights && !p.is_lone()) {
            normalise(sample.y, p.d_inner(), p.finish.epsilon, weights);
        }
        rig.compare(y, sample.y);
        rig.compare(cache, sample.states);
        rig.compare(p.scan.next_history.data, sample.histories);
    });
}

} // namespace ssd::short_mixer
