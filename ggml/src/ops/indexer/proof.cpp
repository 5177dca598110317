#include "ops/indexer/proof.h"

#include "ops/indexer/kernels.h"

#include <numeric>

namespace ssd::indexer {

using namespace graph;

void prove(Target & target, const MaskedScores & real) {
    target.prove({"indexer", "mma", "", {real.n_head, real.is_staged}}, [&](Rig & rig) {
        constexpr int N_TOKEN = 70, N_PAGE = 3, N_KEY = N_PAGE * GGML_SSD_PAGE_KEYS, DIM = ring::DIM;
        const int n_row = N_TOKEN * real.n_head;
        const SampleMatrix cache = rig.matrix(F16, N_KEY, DIM);
        std::vector<int32_t> cells(N_KEY);
        std::iota(cells.rbegin(), cells.rend(), 0);
        const std::vector<float> q = rig.random(n_row * DIM, -1, 1), mask = rig.random(N_TOKEN * N_KEY, -4, 0);

        const KeyGather gather{cache.data,       cache.row_bytes, N_KEY,
                               rig.place(cells), N_KEY,           rig.output(N_KEY * DIM / 2)};
        MaskedScores p{N_TOKEN,        real.n_head,     N_PAGE, rig.place(q),
                       gather.pages,   rig.place(mask), N_KEY,  rig.output(n_row * N_PAGE),
                       real.is_staged, nullptr};
        const Plan small = plan(p, target.card());
        const Resources r = rig.resources(small.scratch_bytes);
        p.workspace = static_cast<char *>(r.scratch);
        cuda::gather_keys(gather, r.ordinal, r.stream);
        cuda::score_masked(p, small, r.ordinal, r.stream);

        std::vector<float> exact(n_row * N_PAGE, -INFINITY), dots(cache.values.period);
        for (int row = 0; row < n_row; ++row) {
            for (size_t i = 0; i < dots.size(); ++i) {
                dots[i] = dot(&q[row * DIM], cache.values[i], DIM);
            }
            for (int key = 0; key < N_KEY; ++key) {
                float & best = exact[row * N_PAGE + key / GGML_SSD_PAGE_KEYS];
                best = greater(best, dots[cells[key] % dots.size()] + mask[row / real.n_head * N_KEY + key]);
            }
        }
        rig.compare(p.scores, exact);
    });
}

} // namespace ssd::indexer
