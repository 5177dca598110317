// The rule for MUL_MAT_ID of few tokens. It takes the whole block, or else the product, in one step that a decode can
// replay.

#include "ops/moe/skinny_experts/rule.h"

#include "graph/tuned.h"
#include "ops/moe/ending.h"
#include "ops/moe/experts/rule.h"
#include "ops/moe/proofs.h"
#include "ops/moe/skinny_experts/kernels.h"
#include "runtime/settings.h"

namespace ssd::skinny_experts {
namespace {

using namespace experts;
using namespace moe;

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_SKINNY_EXPERTS", {"auto", "on", "off"});
    return read;
}

bool is_on(int64_t n_token) { return setting() == "on" || (setting() == "auto" && leaves_to_skinny(n_token)); }

const char * why_not(const Survey & survey, const Tensor & node) {
    if (const char * reason = why_not_skinny(node)) {
        return reason;
    }
    if (!has_only(node, OPERANDS, PARAMETERS)) {
        return UNKNOWN_PARAMETERS;
    }
    if (!has_constant_weights(survey.nodes, node) && !has_cached_experts(survey.nodes, node)) {
        return "its weights are a view, or a node's result";
    }
    if (setting() == "on") {
        return nullptr;
    }
    constexpr int64_t LEAST_WEIGHTS = 1 << 22; // of a token's experts
    constexpr int64_t MOST_TUNED_TOKENS = 10;  // which give the trial's experts two each
    const Tensor & weights = *node.src[WEIGHTS];
    return !are_skinny(node.ne[2], node.ne[1], weights.ne[2]) ? TOO_MANY_TOKENS
           : weights.ne[0] * weights.ne[1] * node.ne[1] < LEAST_WEIGHTS
               ? "the host is faster for so small a product"
               : why_not_faster(survey.target, "skinny_experts", weight_format(weights.type)->name,
                                lesser(node.ne[2], MOST_TUNED_TOKENS));
}

Activations activations_of(const Tensor & product) {
    const Activations in = input_of(product);
    const int n_token = int(product.ne[2]);
    const int64_t stride = in.n_slot > 1 ? in.slot_stride : in.stride;
    expect(is_aligned(in.data, 16) && stride % 4 == 0 && (n_token == 1 || in.stride == stride * in.n_slot),
           UNKNOWN_FORM);
    return {in.data, stride, n_token * in.n_slot, in.n_column};
}

// Some of the nodes from a first product on.
struct Match {
    std::vector<Stage> stages;
    std::vector<matmul::Problem> products; // a merged gate is one stage, and two of these
    std::vector<int> folded;               // the nodes between and after the stages
    const Tensor * router_weights = nullptr;
    Ending ending;

    const router::Match * router = nullptr; // if the take has that too
    std::vector<int> norm = {};             // before that

    const Tensor & first() const { return *stages[0].product; }
};

Match product_alone(const Stage & stage) { return {{stage}, {stage.problem}, {}, nullptr, Ending(stage.last())}; }

std::optional<Match> whole_block(const Survey & survey, const Stage & first) {
    const Nodes & nodes = survey.nodes;
    const std::optional<Hidden> hidden = hidden_after(nodes, first);
    const Tensor * product = hidden ? down_after(nodes, *hidden) : nullptr;
    if (!product || why_not(survey, *product) || why_not(survey, *hidden->stages.back().product)) {
        return std::nullopt;
    }
    const Stage down = whole_stage(nodes, nodes.position_of(*product, hidden->last()));
    const std::optional<Sum> sum = sum_after(nodes, down);
    if (!sum) {
        return std::nullopt;
    }
    Match match{hidden->stages, hidden->products, hidden->positions, sum->router_weights, Ending(sum->last())};
    match.stages.push_back(down);
    match.products.push_back(down.problem);
    match.folded.insert(match.folded.end(), sum->positions.begin(), sum->positions.end());
    return match;
}

enum Phase { MULTIPLYING, SUMMING };

Claim claim_of(const Nodes & nodes, const Match & match) {
    Claim claim;
    const int last = match.ending.last;
    const auto read = [&](const Tensor & tensor, int from, Phase until) {
        claim.reads(nodes.range(tensor), {from, last}, {MULTIPLYING, until});
    };
    claim.add_nodes(match.folded, last);
    for (const Stage & stage : match.stages) {
        claim.add_nodes(stage.positions, last);
        for (const Tensor * constant : stage.constants) {
            read(*constant, stage.positions.front(), SUMMING);
        }
    }
    if (match.router) {
        claim.add_nodes(match.router->positions, last);
        claim.add_nodes(match.norm, last);
    }
    claim_ending(claim, nodes, match.ending, {MULTIPLYING, match.router_weights ? SUMMING : MULTIPLYING});

    const int start = claim.span().first;
    if (match.norm.empty()) {
        read(*match.first().src[ROWS], start, MULTIPLYING);
    } else {
        read(*nodes[match.norm.front()].src[0], start, MULTIPLYING);
        read(*nodes[match.norm.back()].src[1], start, MULTIPLYING);
    }
    if (match.router) {
        for (const Tensor * constant : match.router->constants) {
            read(*constant, start, MULTIPLYING);
        }
        return claim;
    }
    read(*match.first().src[IDS], match.stages[0].positions.front(), MULTIPLYING);
    if (match.router_weights) {
        read(*match.router_weights, match.stages.back().last() + 1, MULTIPLYING);
    }
    return claim;
}

struct BlockStep {
    Problem problem;
    Plan plan;

    void run(const Resources & r) const { skinny_experts::run(problem, plan, ProductStep::context_of(r)); }
};

// By tools/time-presets on an H100. For 2 to 8 tokens the host has one launch for the gate, up and the function between
// them, which also runs the shared expert, and a take breaks that fusion. Each node of an ending stands for a launch.
double estimate_saving(const Problem & p, const Ending & ending) {
    constexpr double FUSION_SAVING = 10;
    const int n_token = p.routing.n_token;
    double megabytes = 0;
    for (const matmul::Problem & stage : p.stages) {
        megabytes += p.routing.n_assignment() * megabytes_of(stage.weights);
    }
    const bool breaks_fusion = p.stages.size() == 3 && n_token > 1 && n_token <= DECODE_TOKENS;
    return LAUNCH_SAVING * ending.n_node() + (breaks_fusion
                                                  ? MATVEC_SAVING * megabytes * (n_token - 1) / n_token - FUSION_SAVING
                                                  : MATVEC_SAVING * megabytes);
}

Problem problem_of(const Survey & survey, const Match & match) {
    Problem problem{routing_of(match.first()), activations_of(match.first()), match.products,
                    ready_shared(survey, match.ending)};
    problem.routing.weights = match.router_weights ? floats(*match.router_weights) : nullptr;
    for (matmul::Problem & stage : problem.stages) {
        stage.epilogue.output = Output::F32; // the down stage's prologue applies the function
        add_codebook(survey, stage.weights);
    }
    fold(problem.stages.back().epilogue, survey.nodes, match.ending);
    if (match.router) {
        const router::Problem & r = match.router->problem;
        problem.input = r.activations;
        problem.routing = {nullptr, 0, problem.routing.n_token, r.n_used, r.n_expert, nullptr, nullptr, r};
        problem.logits = {matmul::f32_weights(r.weights, r.n_expert, r.activations.n_column),
                          {},
                          {nullptr, nullptr, nullptr, r.logit_bias}};
    }
    return problem;
}

// Throws a Mismatch or an Error to decline. The claim has no obstacle.
Take take_of(const Survey & survey, const Match & match, Claim claim) {
    Take take{std::move(claim), {}, {}, true};
    Problem problem = problem_of(survey, match);
    const Plan chosen = plan(problem, survey.target.card());
    survey.target.require_scratch(chosen.scratch_bytes);
    for (const Stage & stage : match.stages) {
        survey.target.prove_layout(*stage.product->src[WEIGHTS]);
    }
    prove(survey.target, problem, chosen);
    for (size_t i = 0; i < problem.stages.size(); ++i) {
        take.counts.push_back({"skinny_experts", i < match.stages.size() ? path_name(chosen.path) : nullptr,
                               settings().log ? describe(problem, chosen, i) : ""});
    }
    if (problem.shared && settings().log) {
        take.counts.back().plan += describe(problem.shared);
    }
    take.saving = setting() == "on" ? INFINITY : estimate_saving(problem, match.ending);
    take.steps.emplace_back(match.ending.last, BlockStep{std::move(problem), chosen});
    return take;
}

// A matvec reads a router's and a shared expert's weights again for each token. With more, their own launches should
// cost less. And their logits would wait for a large shared expert beside them, whose weights are not all fetched
// early.
bool is_better_apart(const Match & match) {
    constexpr int64_t MOST_REREAD_BYTES = 32'000'000;
    const int64_t n_token = match.first().ne[2];
    const router::Problem * const r = match.router ? &match.router->problem : nullptr;
    const int64_t of_shared = match.ending.shared.bytes();
    const int64_t reread = (n_token - 1) * (of_shared + (r ? int64_t(4) * r->n_expert * r->activations.n_column : 0));
    return (r && n_token > 1 && of_shared > LARGE_SHARED_BYTES) ||
           (n_token <= matmul::matvec::MOST_TOKENS && reread > MOST_REREAD_BYTES);
}

std::optional<Take> try_to_take(const Survey & survey, const Match & match) {
    Claim claim = claim_of(survey.nodes, match);
    return survey.obstacle(claim) ? std::nullopt : attempt([&] { return take_of(survey, match, std::move(claim)); });
}

// Of a block that could be on matvecs. The path `few` reads a shared expert once, and leaves a router its own launches.
bool prefers_few(const Survey & survey, Match match) {
    const int64_t n_token = match.first().ne[2];
    match.router = nullptr;
    return n_token <= matmul::matvec::MOST_TOKENS &&
           n_token >= least_few_tokens(match.products, match.ending.shared.bytes()) &&
           attempt([&] { return runs_on_few(problem_of(survey, match), survey.target.card()); }).value_or(false);
}

// With the best of its endings.
std::optional<Take> take_block(const Survey & survey, Match match) {
    for (Ending & ending : endings_after(survey.nodes, match.first(), match.ending.last)) {
        match.ending = std::move(ending);
        const bool is_on_few = prefers_few(survey, match);
        if (is_on_few && match.router) {
            break;
        }
        if (std::optional<Take> take =
                !is_on_few && is_better_apart(match) ? std::nullopt : try_to_take(survey, match)) {
            return take;
        }
    }
    return std::nullopt;
}

bool is_skinny(const Tensor & node) { return is_on(node.ne[2]) && node.ne[2] <= matmul::split_k::MOST_TOKENS; }

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (!is_skinny(node)) {
        return {};
    }
    if (const char * reason = why_not(survey, node)) {
        return reason;
    }
    const Stage whole = whole_stage(survey.nodes, position);
    const std::optional<Match> block = attempt([&] { return whole_block(survey, whole); }).value_or(std::nullopt);
    std::optional<Take> take = block ? take_block(survey, *block) : std::nullopt;
    if (take || (take = try_to_take(survey, product_alone(whole)))) {
        return std::move(*take);
    }
    const Match bare = product_alone(bare_stage(survey.nodes, position));
    Claim claim = claim_of(survey.nodes, bare);
    const char * const reason = survey.obstacle(claim);
    return reason ? Verdict(reason) : take_of(survey, bare, std::move(claim));
}

// Whether the block multiplies the router's own input, by the router's choice.
bool follows(const Nodes & nodes, const Match & block, const router::Match & router) {
    const Tensor &rows = *block.first().src[ROWS], &ids = *block.first().src[IDS];
    const Tensor &x = *nodes[router.positions.front()].src[1], &weights = nodes[router.positions.back()];
    const router::Problem & r = router.problem;
    return &nodes.base(rows) == &nodes.base(x) && is_dense(rows, {x.ne[0], 1, x.ne[1], 1}) && is_reshape_of(x, rows) &&
           ids.data == nodes[router.at_order].data &&
           has_layout(ids, {r.n_used, x.ne[1], 1, 1}, {1, r.n_expert}, I32) &&
           block.first().src[WEIGHTS]->ne[2] == r.n_expert && &nodes.base(*block.router_weights) == &weights &&
           is_reshape_of(*block.router_weights, weights) &&
           has_constant_weights(nodes, nodes[router.positions.front()]);
}

} // namespace

std::optional<Take> take_with_router(const Survey & survey, const router::Match & router,
                                     const std::vector<int> & norm) {
    const Nodes & nodes = survey.nodes;
    const Tensor * const first = nodes.reader(router.at_order, "MUL_MAT_ID", IDS);
    if (!first || first->ne[2] > matmul::matvec::MOST_TOKENS || !is_skinny(*first) || why_not(survey, *first) ||
        is_found_wrong(survey.target, "skinny_experts")) {
        return std::nullopt;
    }
    std::optional<Match> block =
        attempt([&] {
            return whole_block(survey, whole_stage(nodes, nodes.position_of(*first, router.at_order)));
        }).value_or(std::nullopt);
    if (!block || !follows(nodes, *block, router)) {
        return std::nullopt;
    }
    block->router = &router;
    block->norm = norm;
    return take_block(survey, std::move(*block));
}

extern const Rule RULE{
    "skinny_experts", false, {"MUL_MAT_ID"}, examine, setting, [] { return is_on(1); }, is_weight_type,
};

} // namespace ssd::skinny_experts
