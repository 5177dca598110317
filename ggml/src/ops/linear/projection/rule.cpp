#include "ops/linear/projection/rule.h"

#include "graph/tuned.h"
#include "ops/linear/group.h"
#include "ops/linear/projection/crossovers.h"
#include "ops/linear/proofs.h"
#include "runtime/log.h"
#include "runtime/settings.h"

namespace ssd::projection {
namespace {

using namespace linear;

const std::initializer_list<std::string_view> VALUES = {"auto", "fp8",    "off",        "on",      "wgmma",     "mma",
                                                        "int8", "cublas", "fp8-cublas", "fp8-mma", "fp8-scalar"};

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_PROJECTION", VALUES);
    return read;
}

bool has_engine(std::string_view name) { return is_engine_among(VALUES, name); }

int64_t token_count(const Tensor & node) { return node.ne[1] * node.ne[2] * node.ne[3]; }

// Whether it multiplies one matrix by more tokens than a decode has. No other node is counted as declined.
bool is_projection(const Nodes & nodes, const Tensor & node) { return tokens_of_product(nodes, node) > DECODE_TOKENS; }

// A product that `has_company` shares a cut in the graph and a conversion with the one before it. On wgmma any size
// then gains.
const char * obstacle(const Tensor & node, Target & target, bool has_company = false) {
    const Tensor & weights = *node.src[0];
    if (setting() == "off") {
        return "GGML_SSD_PROJECTION is off";
    }
    const WeightFormat * format = weight_format(weights.type);
    if (!format || format->type == WeightType::F32) {
        return NO_KERNEL;
    }
    const bool is_own = format->type == WeightType::BF16 || format->type == WeightType::F8_E4M3;
    if (const char * reason = why_too_precise(node, *format, is_own ? format->type : WeightType::F16)) {
        return reason;
    }
    if (is_found_wrong(target, "projection")) { // asked here too, so that an offer goes on without it
        return FOUND_WRONG;
    }
    if (setting() != "auto" && setting() != "fp8") {
        return nullptr;
    }
    const Finding * tuned = finding_for(target, "projection", format->name);
    if (tuned || setting() == "fp8" || target.card().has_built_in_costs()) {
        const char * reason = why_no_gain(*format, setting() == "fp8", token_count(node), tuned);
        return reason || (has_company && format->is_scalar_quantized() && target.card().has_built_in_costs())
                   ? reason
                   : why_too_small(weights.ne[1], weights.ne[0], token_count(node));
    }
    if (target.record().findings.empty() && settings().greets) {
        warn("%s has not been tuned: `ggml-ssd tune` finds where more of a prompt's work gains on it",
             target.name().c_str());
    }
    return UNTUNED;
}

// The setting or the record's engine, unless it has 8 bits and the node's precision rules that out.
std::string_view choice_for(const Tensor & node, Target & target) {
    const std::string_view choice =
        engine_for(target, "projection", weight_format(node.src[0]->type)->name, token_count(node), setting());
    const bool allows_fp8 = allows_activations(node, AS_Q4) && node.op_params[SUM_PRECISION] != AS_F32;
    const bool is_allowed =
        choice == "int8" ? allows_activations(node, AS_Q8) : choice.substr(0, 3) != "fp8" || allows_fp8;
    return is_allowed ? choice : "on";
}

// Whether the node at `position` is a product that none of the everyday reasons leaves to the host.
bool would_take(const Survey & survey, int position, bool has_company = false) {
    const Tensor & node = survey.nodes[position];
    return is_projection(survey.nodes, node) &&
           attempt([&] { return !obstacle(node, survey.target, has_company); }).value_or(false);
}

struct Kind {
    static constexpr const char * NAME = "projection";
    static constexpr bool TOGETHER = false;

    static Foldable foldable(const matmul::Plan & plan) {
        return {false, plan.encoding != matmul::Encoding::FP8_ROWS, NodeAfter::RESIDUAL};
    }

    static void prove(Target & target, const std::vector<matmul::Problem> & one,
                      const std::vector<matmul::Plan> & plan) {
        projection::prove(target, one[0], plan[0]);
    }

    static constexpr auto would_join = would_take;
    // Its crossovers count the cut.
    static double saving(Target &, const Tensor &, const matmul::Problem &, bool) { return INFINITY; }

    // A matrix stays on wgmma with the one before and shares its operands, unless it is large enough for cuBLAS to
    // make up for another encoding.
    static matmul::Plan plan(const Survey & survey, int position, const matmul::Problem & problem,
                             const matmul::Plan * lead) {
        Target & target = survey.target;
        const Tensor & node = survey.nodes[position];
        const bool follows = lead && lead->path == matmul::Path::WGMMA && setting() == "auto" &&
                             problem.weights.format().is_scalar_quantized() &&
                             node.src[0]->n_element() < LEAST_WEIGHTS_APART;
        const auto chosen =
            matmul::plan(problem, matmul::Regime::PROMPT, follows ? "wgmma" : choice_for(node, target), target.card());
        if (target.ordinal() < 0 || can_multiply(problem, chosen, target.ordinal())) {
            return chosen;
        }
        expect(chosen.path == matmul::Path::FP8_CUBLAS, "cuBLASLt has no kernel for it");
        expect(setting() != "auto", "FP8 with a scale for each token needs cuBLAS 12.9 or later");
        return matmul::plan(problem, matmul::Regime::PROMPT, "fp8-mma", target.card());
    }
};

// The product at `position`, a squared ReLU and the next product, if the first can write the operands of the second.
std::optional<Take> take_handover(const Survey & survey, int position) {
    const Nodes & nodes = survey.nodes;
    int next = position;
    for (int i = 0; i < 3 && next >= 0; ++i) {
        next = nodes.next_work(next);
    }
    if (next < 0 || !would_take(survey, next)) {
        return std::nullopt;
    }
    std::optional<FunctionBefore> between = function_before(nodes, next);
    if (!between || nodes[between->positions.front()].src[0] != &nodes[position]) {
        return std::nullopt;
    }
    Group<Kind> giver(survey, position), taker(survey, next);
    if (!taker.is_single() || !can_hand_over(giver.first_plan(), taker.first_plan(), between->activations)) {
        return std::nullopt;
    }
    prove_handover(survey.target, giver.first_problem());
    giver.hand_over();
    between->activations.is_handed_over = true;
    Verdict verdict = take_group(survey, position, giver);
    Take * const take = std::get_if<Take>(&verdict);
    if (!take) {
        return std::nullopt;
    }
    take->claim.unwritten.push_back(position);
    return taker.join(*take, {between->activations, between->positions, position}) ? std::nullopt
                                                                                   : std::optional(std::move(*take));
}

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (!is_projection(survey.nodes, node)) {
        return {};
    }
    if (const char * reason = obstacle(node, survey.target)) {
        return reason;
    }
    if (std::optional<Take> take = attempt([&] { return take_handover(survey, position); }).value_or(std::nullopt)) {
        return std::move(*take);
    }
    return take_group<Kind>(survey, position);
}

bool reads(const Survey & survey, int position, const Tensor & result) {
    return would_take(survey, position) && &survey.nodes.base(*survey.nodes[position].src[1]) == &result;
}

constexpr Absorber ABSORBER{reads, absorb<Kind>};

} // namespace

bool leaves_to_skinny(int64_t n_token) {
    return setting() == "auto" || setting() == "fp8" || (setting() != "off" && n_token <= DECODE_TOKENS);
}

extern const Rule RULE{
    "projection",   false,     {"MUL_MAT"}, examine, setting, [] { return setting() != "off"; },
    is_weight_type, &ABSORBER, has_engine,
};

} // namespace ssd::projection
