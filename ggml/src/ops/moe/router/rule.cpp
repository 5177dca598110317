// The rule for the router of few tokens, with the norm before it. A decode can replay its step, which then shares a
// waypoint with the layer before and with the experts.

#include "graph/rule.h"
#include "graph/patterns/neighbours.h"
#include "graph/tuned.h"
#include "ops/moe/experts/rule.h"
#include "ops/moe/proofs.h"
#include "ops/moe/router/kernels.h"
#include "ops/moe/router/pattern.h"
#include "ops/moe/skinny_experts/rule.h"
#include "runtime/settings.h"

namespace ssd::router {
namespace {

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_ROUTER", {"auto", "on", "off"});
    return read;
}

bool is_on(int64_t n_token) { return setting() == "on" || (setting() == "auto" && experts::leaves_to_skinny(n_token)); }

// On an H100, routers that stood alone among the host's nodes saved 5 microseconds for 2 tokens, and 8 or more from 4
// on.
constexpr double SAVING = 4.5;

// Of a router that is taken before the experts of a prompt too. So few take little more than the launch.
constexpr int64_t MOST_SMALL_TERMS = 1 << 23;

struct RouterStep {
    Problem problem;
    Plan plan;

    void run(const Resources & r) const { route(problem, plan, r.scratch, r.ordinal, r.stream); }
};

enum Phase { MULTIPLYING, CHOOSING };

// `norm` has the positions of its two nodes, or none.
Claim claim_of(const Nodes & nodes, const Match & match, const std::vector<int> & norm) {
    const int first = norm.empty() ? match.positions.front() : norm.front(), last = match.positions.back();
    Claim claim;
    const auto write = [&](int position) {
        claim.add_result(position);
        claim.writes(nodes.range(nodes[position]), {position, last}, {CHOOSING, CHOOSING});
    };
    const auto read = [&](const Tensor & tensor, Phase until) {
        claim.reads(nodes.range(tensor), {first, last}, {MULTIPLYING, until});
    };
    for (const int position : match.positions) {
        position == match.at_order || position == last ? write(position) : claim.add_intermediate(position);
    }
    for (const Tensor * constant : match.constants) {
        read(*constant, CHOOSING);
    }
    if (norm.empty()) {
        read(*nodes[first].src[1], MULTIPLYING);
    } else {
        claim.add_intermediate(first);
        write(norm.back());
        read(*nodes[first].src[0], CHOOSING);
        read(*nodes[norm.back()].src[1], CHOOSING);
    }
    return claim;
}

// With its experts it has no launch of its own.
std::optional<Take> take_with_experts(const Survey & survey, Match match, const patterns::FunctionBefore * norm) {
    match.problem.activations = norm ? norm->activations : match.problem.activations;
    std::optional<Take> take =
        skinny_experts::take_with_router(survey, match, norm ? norm->positions : std::vector<int>());
    if (take) {
        survey.target.prove_layout(*survey.nodes[match.positions.front()].src[0]);
        take->counts.push_back(
            {"router", "top-k", settings().log ? describe(match.problem) + ", with its experts" : ""});
        take->saving += setting() == "on" ? INFINITY : SAVING + patterns::LAUNCH_SAVING;
    }
    return take;
}

Verdict examine(const Survey & survey, int position) {
    const Nodes & nodes = survey.nodes;
    const Tensor & node = nodes[position];
    if (!is_on(node.ne[1]) || node.ne[1] > MOST_TOKENS || node.src[0]->type != F32 || !is_router(nodes, position)) {
        return {};
    }
    if (settings().host_forks_streams) {
        return FORKED_STREAMS;
    }
    if (const char * reason = setting() == "auto" ? why_not_faster(survey.target, "router", "", node.ne[1]) : nullptr) {
        return reason;
    }
    const Match match = match_router(nodes, position);
    Problem problem = match.problem;
    if (setting() == "auto" && !experts::are_skinny(node.ne[1], problem.n_used, problem.n_expert) &&
        node.src[0]->n_element() * node.ne[1] > MOST_SMALL_TERMS) {
        return experts::TOO_MANY_TOKENS;
    }
    const std::optional<patterns::FunctionBefore> before = patterns::function_before(nodes, position);
    const bool has_norm = before && before->activations.prologue == matmul::Prologue::NORM;
    if (std::optional<Take> take = take_with_experts(survey, match, has_norm ? &*before : nullptr)) {
        return std::move(*take);
    }
    Claim claim = claim_of(nodes, match, {});
    if (has_norm) {
        if (Claim wider = claim_of(nodes, match, before->positions); !survey.obstacle(wider)) {
            claim = std::move(wider);
            problem.activations = before->activations;
            problem.normed = floats(nodes[before->positions.back()]);
        }
    }
    const Plan chosen = plan(problem, survey.target.card());
    survey.target.require_scratch(chosen.scratch_bytes);
    survey.target.prove_layout(*node.src[0]);
    prove(survey.target, problem, chosen);
    return Take{claim,
                {{match.positions.back(), RouterStep{problem, chosen}}},
                {{"router", "top-k", settings().log ? describe(problem) : ""}},
                true,
                setting() == "on"                      ? INFINITY
                : finding_for(survey.target, "router") ? TUNED_SAVING
                                                       : SAVING};
}

} // namespace

extern const Rule RULE{"router", false, {"MUL_MAT"}, examine, setting, [] { return is_on(1); }};

} // namespace ssd::router
