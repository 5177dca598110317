#include "ops/mamba2/proofs.h"

#include "recurrent/kernels.h"

namespace ssd::mixer {

using namespace graph;

void prove(Target & target, const FinishProblem & real) {
    target.prove({"mixer", "finish", "", {real.length, !!real.weights}}, [&](Rig & rig) {
        constexpr int N_GROUP = 2, N_ROW = 2 * N_GROUP, STATE_SIZE = 1028;
        std::vector<float> rows = rig.random(N_ROW * real.length, -3, 3);
        const std::vector<float> weights = rig.random(N_GROUP * real.length, 0.5, 2),
                                 states = rig.random(STATE_SIZE, -1, 1);
        const FinishProblem p{rig.place(rows),
                              rig.output(rows.size()),
                              real.weights ? rig.place(weights) : nullptr,
                              real.epsilon,
                              N_ROW,
                              N_GROUP,
                              real.length,
                              rig.place(states),
                              rig.output(STATE_SIZE),
                              STATE_SIZE,
                              STATE_SIZE,
                              1};
        const Resources r = rig.resources(0);
        target.is_gpu() ? cuda::finish_mixer(p, r.ordinal, r.stream) : cpu::finish_mixer(p, 0, 1);
        if (p.weights) {
            normalise(rows, p.length, p.epsilon, weights);
        }
        rig.compare(p.out, rows);
        rig.compare(p.cache, states);
    });
}

} // namespace ssd::mixer
