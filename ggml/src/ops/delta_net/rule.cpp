// The rule for a prompt's gated delta net: the whole mixer where it can, and otherwise the host's node alone.

#include "graph/rule.h"
#include "ops/delta_net/choice.h"
#include "ops/delta_net/chunked/kernels.h"
#include "ops/delta_net/mixer.h"
#include "ops/delta_net/proofs.h"
#include "ops/delta_net/short_delta_net/problem.h"

namespace ssd::delta_net {
namespace {

struct ChunkedStep {
    Problem problem;
    chunked::Plan plan;

    void run(const Resources & r) const { chunked::run(problem, plan, r.scratch, r.ordinal, r.stream); }
};

Take take_of(Target & target, const Problem & problem, Claim claim, const char * path, const std::string & remark) {
    const chunked::Plan plan = chunked::plan(problem, target.card());
    target.require_scratch(plan.scratch_bytes);
    prove(target, problem, plan);
    const int position = claim.span().last;
    return {std::move(claim),
            {{position, ChunkedStep{problem, plan}}},
            {{"delta_net", path, settings().log ? describe(problem, plan) + remark : ""}},
            may_replay(int64_t(problem.n_seq) * problem.n_token)};
}

// Until the norm, the rule's output lies where the host would have put it, unless an input does. Then it takes scratch.
void lend_node(const Survey & survey, const Mixer & m, Problem & problem, Claim & claim) {
    Claim wider = claim;
    wider.writes({m.node->data, m.state_store->src[0]->data}, m.until_last(m.node), {RECURRING, NORMING});
    if (!survey.obstacle(wider)) {
        problem.out.data = floats(*m.node);
        claim = std::move(wider);
    }
}

// The copy that may follow the norm can lie over a part of z. It then stays with the host.
Take take_mixer(const Survey & survey, int position) {
    const char * reason = nullptr;
    for (const bool takes_copy : {true, false}) {
        const Mixer m(survey.nodes, position, takes_copy);
        const Tensor & z = *m.gate->src[0];
        const bool is_over_z = m.output->data == z.data && is_dense(z, sizes_of(z));
        for (const CacheWork & work : m.choices()) {
            auto [claim, of_z] = m.claim(work, NORMING);
            claim.add_result(m.position_of(m.output));
            claim.writes(survey.nodes.range(*m.output), m.until_last(m.output), {NORMING, NORMING},
                         is_over_z ? of_z : -1);
            if (!(reason = survey.obstacle(claim))) {
                Problem problem = m.problem_with(work);
                lend_node(survey, m, problem, claim);
                return take_of(survey.target, problem, std::move(claim), "mixer",
                               problem.out.data ? "" : "; the norm reads scratch");
            }
        }
    }
    throw Mismatch(reason);
}

Verdict examine(const Survey & survey, int position) {
    const Choice & choice = prompt_choice();
    const Tensor & node = survey.nodes[position];
    if (!choice.is_forced() && tokens_of(node) <= short_delta_net::MOST_TOKENS) {
        return {};
    }
    if (const char * reason =
            choice.is_on() ? choice.why_not(survey.target, tokens_of(node)) : "GGML_SSD_DELTA_NET is off") {
        return reason;
    }
    const Problem bare = problem_of(node);
    try {
        return take_mixer(survey, position);
    } catch (const std::runtime_error & refusal) {
        return take_of(survey.target, bare, Claim::of_node(survey.nodes, position), "node",
                       std::string("; the host keeps the rest of the mixer, as ") + refusal.what());
    }
}

} // namespace

extern const Rule RULE{
    "delta_net",
    false,
    {"GATED_DELTA_NET"},
    examine,
    [] { return prompt_choice().setting; },
    [] { return prompt_choice().is_on(); },
};

} // namespace ssd::delta_net
