#include "ops/moe/proofs.h"

#include "ops/moe/router/kernels.h"
#include "ops/moe/sample.h"

namespace ssd::router {
namespace {

using namespace graph;
using namespace samples;

constexpr int SAMPLE_COLUMNS = 256;

// Scores may tie, so the order is judged by the keys that it finds, and the weights for the experts that it chose.
void check(Rig & rig, Problem p, const Card & card) {
    const int n_token = p.activations.n_token, n_expert = p.n_expert;
    const SampleMatrix weights =
        rig.matrix(F32, n_expert, SAMPLE_COLUMNS, p.weights, int64_t(4) * n_expert * p.activations.n_column);
    const SampleTokens tokens = sample_tokens(rig, p.activations, n_token, weights);
    const std::vector<float> logit_bias = rig.random(n_expert, -1, 1), choice_bias = rig.random(n_expert, 0, 0.1f);
    p.activations = tokens.activations;
    p.weights = reinterpret_cast<const float *>(weights.data);
    p.normed = p.normed ? rig.output(n_token * SAMPLE_COLUMNS) : nullptr;
    p.logit_bias = p.logit_bias ? rig.place(logit_bias) : nullptr;
    p.choice_bias = p.choice_bias ? rig.place(choice_bias) : nullptr;
    p.order = rig.place(std::vector<int32_t>(n_token * n_expert));
    p.out = rig.output(n_token * p.n_used);
    const Plan small = plan(p, card);
    const Resources r = rig.resources(small.scratch_bytes);
    route(p, small, r.scratch, r.ordinal, r.stream);

    const std::vector<int32_t> order = rig.read(p.order, n_token * n_expert);
    const Periodic logits = times(tokens.values, weights.values, n_expert);
    std::vector<float> exact;
    for (int token = 0; token < n_token; ++token) {
        std::vector<float> scores(logits[token], logits[token] + n_expert);
        for (int e = 0; p.logit_bias && e < n_expert; ++e) {
            scores[e] += logit_bias[e];
        }
        moe::apply_gating(p, scores);
        const auto key = [&](int e) { return scores[e] + (p.choice_bias ? choice_bias[e] : 0); };
        std::vector<float> chosen, found, best;
        for (int rank = 0; rank < n_expert; ++rank) {
            const int e = int(unsigned(order[token * n_expert + rank]) % n_expert);
            chosen.push_back(scores[e]);
            found.push_back(key(e));
            best.push_back(key(rank));
        }
        std::sort(best.rbegin(), best.rend());
        rig.hold(found, best);
        chosen.resize(p.n_used);
        moe::weigh(p, chosen);
        exact.insert(exact.end(), chosen.begin(), chosen.end());
    }
    rig.compare(p.out, exact);
    if (p.normed) {
        rig.compare(p.normed, tokens.values.first(n_token));
    }
}

} // namespace

void prove(Target & target, const Problem & p, const Plan & plan) {
    const int form = bits_of(p.normed, p.logit_bias, p.choice_bias, p.has_softmax_of_chosen, p.divides);
    target.prove({"router", "top-k", "", {plan.is_sliced, p.n_expert, int(p.gating), form}},
                 [&](Rig & rig) { check(rig, p, target.card()); });
}

} // namespace ssd::router
