#include "ops/sampler/proof.h"

#include "ops/sampler/kernels.h"

#include <numeric>

namespace ssd::sampler {
namespace {

using namespace graph;

constexpr int N_LOGIT = SLICE + 300, K = 40;
constexpr float SCALE = 100, LARGEST = 38;

// Registers, in the order of the instructions that write them.
enum : uint8_t { NEGATED = FIRST_COMPUTED, ORDER, RISING, SHARES, SUMS, EXCESS, IS_PAST, COUNT, LIMITED, PLACE, TOKEN };
enum : uint8_t { LOGS = TOKEN + 1, CHANGED, TOTALS, GREATEST };

constexpr Program PROGRAM{N_LOGIT,
                          K,
                          1,
                          GREATEST + 1 - FIRST_COMPUTED,
                          4,
                          {{KEPT_IDS, K}, {TOKEN, 1}, {GREATEST, 1}, {TOTALS, K}},
                          {{Op::SCALE, KEPT_LOGITS, 0, 0, K, K, 0, 0, -SCALE, 1},
                           {Op::ARGSORT, NEGATED, 0, 0, K, K, 0, 0, 0, 0},
                           {Op::GET_ROWS, KEPT_LOGITS, ORDER, 0, K, K, K, 0, 0, 0},
                           {Op::SOFT_MAX, RISING, 0, 0, K, K, 0, 0, 0, 0},
                           {Op::CUMSUM, SHARES, 0, 0, K, K, 0, 0, 0, 0},
                           {Op::SUB, SUMS, SCALAR, 0, K, K, 1, 0, 0, 0},
                           {Op::STEP, EXCESS, 0, 0, K, K, 0, 0, 0, 0},
                           {Op::SUM, IS_PAST, 0, 0, 1, K, 0, 0, 0, 0},
                           {Op::CLAMP, COUNT, 0, 0, 1, 1, 0, 0, 1, LARGEST},
                           {Op::TO_I32, LIMITED, 0, 0, 1, 1, 0, 0, 0, 0},
                           {Op::GET_ROWS, KEPT_IDS, PLACE, 0, 1, K, 1, 0, 0, 0},
                           {Op::LOG, SHARES, 0, 0, K, K, 0, 0, 0, 0},
                           {Op::SET_ROWS, LOGS, PLACE, SCALAR, K, K, 1, 0, 0, 0},
                           {Op::ADD, CHANGED, SUMS, 0, K, K, K, 0, 0, 0},
                           {Op::ARGMAX, TOTALS, 0, 0, 1, K, 0, 0, 0, 0}}};

void check(Rig & rig, const Card & card) {
    constexpr int BIASED = SLICE + 7, N_PAST = 15;
    std::vector<float> logits = rig.random(N_LOGIT, -50, 50);
    Problem p{PROGRAM, 1, {}};
    Row & row = p.rows[0];
    row.logits = rig.place(logits);
    row.biases = rig.place(std::vector<float>{50.5f - logits[BIASED]});
    row.bias_ids = rig.place(std::vector<int32_t>{BIASED});
    logits[BIASED] += 50.5f - logits[BIASED];

    std::vector<int32_t> ids(N_LOGIT);
    std::iota(ids.begin(), ids.end(), 0);
    std::stable_sort(ids.begin(), ids.end(), [&](int a, int b) { return logits[a] > logits[b]; });
    ids.resize(K);
    std::vector<float> shares, sums(K), totals;
    std::transform(ids.rbegin(), ids.rend(), std::back_inserter(shares),
                   [&](int id) { return std::exp(logits[id] - 50); });
    const float total = std::accumulate(shares.begin(), shares.end(), 0.f);
    std::partial_sum(shares.begin(), shares.end(), sums.begin());
    const float scalar = (sums[K - N_PAST - 1] + sums[K - N_PAST]) / 2 / total;
    for (int i = 0; i < K; ++i) {
        totals.push_back((i == N_PAST ? scalar : std::log(shares[i] / total)) + sums[i] / total);
    }

    row.scalar = rig.place(std::vector<float>{scalar});
    int32_t * const integers = rig.place(std::vector<int32_t>(K + 2, -1));
    float * const floats = rig.output(K);
    std::copy_n(std::array<void *, 4>{integers, integers + K, integers + K + 1, floats}.begin(), 4, row.results);
    const Plan small = plan(p.program, card);
    const Resources r = rig.resources(small.scratch_bytes);
    sample(p, small, r.scratch, r.ordinal, r.stream);

    ids.insert(ids.end(), {ids[N_PAST], N_PAST});
    rig.hold({float(rig.read(integers, K + 2) == ids)}, {1});
    rig.compare(floats, totals);
}

} // namespace

void prove(Target & target) {
    target.prove({"sampler", "top-k", "", {}}, [&](Rig & rig) { check(rig, target.card()); });
}

} // namespace ssd::sampler
