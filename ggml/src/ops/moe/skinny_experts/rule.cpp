// The rule for MUL_MAT_ID of few tokens. It takes the whole routed block, or else the product, in one step that a
// decode can replay.

#include "ops/moe/experts/rule.h"
#include "graph/tuned.h"
#include "ops/moe/pattern.h"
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
    int last;
};

Match product_alone(const Stage & stage) { return {{stage}, {stage.problem}, {}, nullptr, stage.last()}; }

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
    Match match{hidden->stages, hidden->products, hidden->positions, sum->router_weights, sum->last()};
    match.stages.push_back(down);
    match.products.push_back(down.problem);
    match.folded.insert(match.folded.end(), sum->positions.begin(), sum->positions.end());
    return match;
}

enum Phase { ENCODING, MULTIPLYING, SUMMING };

Claim claim_of(const Nodes & nodes, const Match & match) {
    Claim claim;
    claim.add_nodes(match.folded, match.last);
    for (const Stage & stage : match.stages) {
        claim.add_nodes(stage.positions, match.last);
        for (const Tensor * constant : stage.constants) {
            claim.reads(nodes.range(*constant), {stage.positions.front(), match.last}, {ENCODING, SUMMING});
        }
    }
    const Tensor & first = *match.stages[0].product;
    const Span all{match.stages[0].positions.front(), match.last};
    claim.reads(nodes.range(*first.src[ROWS]), all, {ENCODING, MULTIPLYING});
    claim.reads(nodes.range(*first.src[IDS]), all, {ENCODING, MULTIPLYING});
    if (match.router_weights) {
        claim.reads(nodes.range(*match.router_weights), {match.stages.back().last() + 1, match.last},
                    {MULTIPLYING, MULTIPLYING});
    }
    claim.writes(nodes.range(nodes[match.last]), {match.last, match.last},
                 {match.router_weights ? SUMMING : MULTIPLYING, SUMMING});
    return claim;
}

struct BlockStep {
    Problem problem;
    Plan plan;

    void run(const Resources & r) const { skinny_experts::run(problem, plan, ProductStep::context_of(r)); }
};

// By tools/time-presets on an H100. For 2 to 8 tokens the host has one launch for the gate, up
// and the function between them, which also runs the shared expert, and a take breaks that fusion.
double estimate_saving(const Problem & p) {
    constexpr double FUSION_SAVING = 10;
    const int n_token = p.routing.n_token;
    double megabytes = 0;
    for (const matmul::Problem & stage : p.stages) {
        megabytes += p.routing.n_assignment() * megabytes_of(stage.weights);
    }
    const bool breaks_fusion = p.stages.size() == 3 && n_token > 1 && n_token <= DECODE_TOKENS;
    return breaks_fusion ? MATVEC_SAVING * megabytes * (n_token - 1) / n_token - FUSION_SAVING
                         : MATVEC_SAVING * megabytes;
}

// Throws a Mismatch or an Error to decline.
Take take_of(const Survey & survey, const Match & match) {
    Take take{claim_of(survey.nodes, match), {}, {}, true};
    const char * reason = survey.obstacle(take.claim);
    expect(!reason, reason);

    const Tensor & first = *match.stages[0].product;
    Problem problem{routing_of(first), activations_of(first), match.products, floats(survey.nodes[match.last])};
    problem.routing.weights = match.router_weights ? floats(*match.router_weights) : nullptr;
    for (matmul::Problem & stage : problem.stages) {
        stage.epilogue.output = Output::F32; // the down stage's prologue applies the function
        add_codebook(survey, stage.weights);
    }
    const Plan chosen = plan(problem, survey.target.card());
    survey.target.require_scratch(chosen.scratch_bytes);
    for (const Stage & stage : match.stages) {
        survey.target.prove_layout(*stage.product->src[WEIGHTS]);
    }
    prove(survey.target, problem, chosen);
    for (size_t i = 0; i < problem.stages.size(); ++i) {
        take.counts.push_back({"skinny_experts", i < match.stages.size() ? path_name(chosen.stages[i].path) : nullptr,
                               settings().log ? describe(problem, chosen, i) : ""});
    }
    take.saving = setting() == "on" ? INFINITY : estimate_saving(problem);
    take.steps.emplace_back(match.last, BlockStep{std::move(problem), chosen});
    return take;
}

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (!is_on(node.ne[2]) || node.ne[2] > matmul::split_k::MOST_TOKENS) {
        return {};
    }
    if (const char * reason = why_not(survey, node)) {
        return reason;
    }
    const Stage whole = whole_stage(survey.nodes, position);
    for (const std::optional<Match> & match :
         {attempt([&] { return whole_block(survey, whole); }).value_or(std::nullopt),
          std::optional(product_alone(whole))}) {
        if (std::optional<Take> take = match ? attempt([&] { return take_of(survey, *match); }) : std::nullopt) {
            return std::move(*take);
        }
    }
    return take_of(survey, product_alone(bare_stage(survey.nodes, position)));
}

} // namespace

extern const Rule RULE{
    "skinny_experts", false, {"MUL_MAT_ID"}, examine, setting, [] { return is_on(1); }, is_weight_type,
};

} // namespace ssd::skinny_experts
