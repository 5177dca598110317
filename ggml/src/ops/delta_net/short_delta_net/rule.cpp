// The rule for a whole gated delta net mixer of short sequences, with the host's gathers from its caches. It is one
// step, which a decode can replay.

#include "graph/rule.h"
#include "ops/delta_net/choice.h"
#include "ops/delta_net/mixer.h"
#include "ops/delta_net/proofs.h"
#include "ops/delta_net/short_delta_net/kernels.h"

namespace ssd::short_delta_net {
namespace {

using namespace graph;
using delta_net::CacheWork, delta_net::NORMING, delta_net::RECURRING, delta_net::short_choice;

constexpr double SAVING = 15; // an estimate: the host has a dozen launches, as for Mamba-2

static_assert(HEAD_DIM % matmul::NORM_SEGMENT == 0);

struct MixerStep {
    Problem problem;
    Plan plan;

    void run(const Resources & r) const { mix(problem, plan, r.scratch, r.ticket, r.ordinal, r.stream); }
};

class Planner {
  public:
    Planner(const Survey & survey, int position) : survey(survey), nodes(survey.nodes), m(nodes, position, true) {}

    // Only a lone mixer is left open. Its result may lie at the end of either of two members.
    static Offer offer(std::shared_ptr<const Planner> self) {
        const delta_net::Mixer & m = self->m;
        const std::array places{m.node, m.window};
        const bool is_lone = m.problem.n_seq == 1 && m.problem.n_token == 1;
        return {m.output, m.last_position(), is_lone ? int(places.size()) : 0,
                [self, places](int way) { return self->open(*places[way]); }, [self] { return self->closed(); }};
    }

  private:
    OpenTake open(const Tensor & place) const {
        const int row = m.problem.n_head * HEAD_DIM;
        float * const y = floats(place) + place.n_element() - 2 * row;
        expect(is_aligned(y, 16), patterns::UNALIGNED_ROWS);
        const char * reason = nullptr;
        for (const CacheWork & work : m.choices()) {
            Claim claim = m.claim(work, RECURRING).first;
            claim.add_result(m.position_of(m.output));
            claim.writes({reinterpret_cast<const char *>(y), nodes.range(place).end}, m.until_last(&place),
                         {RECURRING, RECURRING});
            if (!(reason = survey.obstacle(claim))) {
                claim.unwritten.push_back(m.position_of(m.output));
                return {take(work, std::move(claim), nullptr, y),
                        {y, row, 1, row, matmul::Prologue::NORM, y + row, 0, HEAD_DIM, m.problem.norm.epsilon}};
            }
        }
        throw Mismatch(reason);
    }

    // The states of crossed sequences wait where the host would have put all of them, unless an input lies there.
    Take closed() const {
        const Tensor & snapshots = *m.state_store->src[0];
        const char * reason = nullptr;
        for (const CacheWork & work : m.choices()) {
            Claim claim = m.claim(work, RECURRING).first;
            claim.add_result(m.position_of(m.output));
            claim.writes(nodes.range(*m.output), m.until_last(m.output), {NORMING, NORMING});
            if (work.gathers_states && m.problem.n_seq > 1) {
                Claim wider = claim;
                wider.writes(nodes.range(snapshots), m.until_last(m.node), {RECURRING, NORMING});
                if (!survey.obstacle(wider)) {
                    return take(work, std::move(wider), floats(snapshots), nullptr);
                }
            }
            if (!(reason = survey.obstacle(claim))) {
                return take(work, std::move(claim), nullptr, nullptr);
            }
        }
        throw Mismatch(reason);
    }

    Take take(const CacheWork & work, Claim claim, float * waiting_states, float * lone_output) const {
        const Problem problem{m.problem_with(work), m.is_settled(work), waiting_states, lone_output};
        const Plan chosen = plan(problem, survey.target.card());
        survey.target.require_scratch(chosen.scratch_bytes);
        prove(survey.target, problem, chosen);
        return {std::move(claim),
                {{m.last_position(), MixerStep{problem, chosen}}},
                {{"short_delta_net", "recurrent", settings().log ? describe(problem, chosen) : ""}},
                true,
                short_choice().is_forced() ? INFINITY : SAVING};
    }

    const Survey & survey;
    const Nodes & nodes;
    const delta_net::Mixer m;
};

Verdict examine(const Survey & survey, int position) {
    const int64_t n_token = delta_net::tokens_of(survey.nodes[position]);
    if (!short_choice().is_on() || n_token > MOST_TOKENS) {
        return {};
    }
    if (settings().host_forks_streams) {
        return FORKED_STREAMS;
    }
    if (const char * reason = short_choice().why_not(survey.target, n_token)) {
        return reason;
    }
    return Planner::offer(std::make_shared<Planner>(survey, position));
}

} // namespace

extern const Rule RULE{
    "short_delta_net",
    false,
    {"GATED_DELTA_NET"},
    examine,
    [] { return short_choice().setting; },
    [] { return short_choice().is_on(); },
};

} // namespace ssd::short_delta_net
