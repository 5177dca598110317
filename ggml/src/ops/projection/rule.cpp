#include "ops/projection/rule.h"

#include "graph/tuned.h"
#include "ops/projection/crossovers.h"
#include "ops/projection/group.h"
#include "ops/projection/kernels.h"
#include "ops/projection/proof.h"
#include "runtime/log.h"
#include "runtime/settings.h"
#include "weights/codebooks.h"

#include <strings.h>

namespace ssd::projection {
namespace {

// ggml's ranks of precision.
enum Precision { ANY = 0, AS_F32 = 10, AS_BF16 = 15, AS_F16 = 20, AS_Q8 = 30, AS_Q4 = 40 };

std::string_view setting() {
    static const auto read = read_choice(
        "GGML_SSD_PROJECTION", {"auto", "fp8", "off", "on", "wgmma", "cublas", "fp8-cublas", "fp8-mma", "fp8-scalar"});
    return read;
}

bool user_wants_f32() {
    static const bool wants = [type = variable("GGML_CUDA_CUBLAS_COMPUTE_TYPE")] {
        return strcasecmp(type.c_str(), "f32") == 0 || strcasecmp(type.c_str(), "fp32") == 0;
    }();
    return wants;
}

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
    if (is_found_wrong(target, "projection")) { // asked here too, so that a mixer goes on without it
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
                   : why_too_small(weights.ne[1] * weights.ne[0], token_count(node));
    }
    if (target.record().empty() && settings().greets) {
        warn("%s has not been tuned: `ggml-ssd tune` finds where more of a prompt's work gains on it",
             target.name().c_str());
    }
    return UNTUNED;
}

// The setting, unless it is FP8 and the node's precision rules that out.
std::string_view choice_for(const Tensor & node) {
    const int least = node.op_params[ACTIVATION_PRECISION];
    const bool allows_fp8 = (least == ANY || least >= AS_Q4) && node.op_params[SUM_PRECISION] != AS_F32;
    return !allows_fp8 && setting().substr(0, 3) == "fp8" ? "on" : setting();
}

struct Kind {
    using Plan = projection::Plan;
    using Product = ssd::Product;

    static constexpr bool ENCODES = true;
    static constexpr Epilogue EPILOGUE{false, NodeAfter::RESIDUAL};

    static void fold(Product & p, const NodeAfter & node) {
        (node.is_sum() ? p.residual : p.scale) = floats(*node.operand);
    }

    static bool would_join(const Survey & survey, int position) {
        const Tensor & node = survey.nodes[position];
        return is_projection(survey.nodes, node) &&
               attempt([&] { return !obstacle(node, survey.target, true); }).value_or(false);
    }

    static Plan plan(const Survey & survey, int position, const Activations & activations, const Product & product) {
        Target & target = survey.target;
        Plan chosen = projection::plan(activations, product, choice_for(survey.nodes[position]), target.card());
        if (target.ordinal() >= 0 && !cuda::can_project(activations, product, chosen, target.ordinal())) {
            expect(chosen.path == Path::FP8_CUBLAS, "cuBLASLt has no kernel for it");
            expect(setting() != "auto", "FP8 with a scale for each token needs cuBLAS 12.9 or later");
            chosen = projection::plan(activations, product, "fp8-mma", target.card());
        }
        target.require_scratch(chosen.scratch_bytes);
        return chosen;
    }

    static constexpr auto prove = projection::prove;

    static int form(const Plan & plan) { return int(plan.encoding); }
    static int slab_tokens(const Plan & plan) { return plan.slab_tokens; }

    static Count count(const Activations & activations, const Product & product, const Plan & plan) {
        return {"projection", path_name(plan.path), settings().log ? describe(activations, product, plan) : ""};
    }

    static void run(const Activations & activations, bool is_encoded, const Product & product, const Plan & plan,
                    const Resources & r) {
        cuda::project(activations, is_encoded, product, plan, r.scratch, r.ticket, r.ordinal, r.stream);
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
    const std::optional<FunctionBefore> between = function_before(nodes, next);
    if (!between || nodes[between->positions.front()].src[0] != &nodes[position]) {
        return std::nullopt;
    }
    Group<Kind> giver(survey, position), taker(survey, next);
    if (!taker.is_single() || !can_hand_over(giver.first_plan(), taker.first_plan(), between->activations)) {
        return std::nullopt;
    }
    prove_handover(survey.target, giver.first_product(), giver.plain.n_column);
    giver.first_plan().gives_operands = taker.first_plan().takes_operands = true;
    Verdict verdict = take_group(survey, position, giver);
    Take * const take = std::get_if<Take>(&verdict);
    if (!take) {
        return std::nullopt;
    }
    take->claim.unwritten.push_back(position);
    return taker.join(*take, {between->activations, between->positions, position, true})
               ? std::nullopt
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

} // namespace

bool leaves_to_skinny(int64_t n_token) {
    return setting() == "auto" || setting() == "fp8" || (setting() != "off" && n_token <= DECODE_TOKENS);
}

int64_t tokens_of_product(const Nodes & nodes, const Tensor & node) {
    return nodes.is(node, "MUL_MAT") && node.src[0]->ne[2] * node.src[0]->ne[3] == 1 ? token_count(node) : 0;
}

Product product_at(const Survey & survey, int position) {
    const Tensor &node = survey.nodes[position], &weights = *node.src[0];
    const WeightFormat & format = *weight_format(weights.type);
    const int64_t row_bytes = format.row_bytes(weights.ne[0]);
    expect(has_only(node, 2, PARAMETERS), UNKNOWN_PARAMETERS);
    // Weights that are split over several cards have `extra`, and no data of their own.
    expect(!weights.extra && is_aligned(weights.data, 16) && int64_t(weights.nb[0]) == format.block_bytes &&
               int64_t(weights.nb[1]) == row_bytes && weights.ne[1] <= INT_MAX && is_dense(node, sizes_of(node)) &&
               is_aligned(node.data, 16),
           UNKNOWN_FORM);
    survey.target.prove_layout(weights);

    const void * codebook =
        codebook_on_device(format, survey.nodes.words.dequantizer(weights.type), survey.target.ordinal());
    return {weights.data, format.type, int(weights.ne[1]), row_bytes, floats(node), floats(node), nullptr,
            nullptr,      codebook};
}

const char * why_too_precise(const Tensor & node, const WeightFormat & format, WeightType operands) {
    if (user_wants_f32()) {
        return "GGML_CUDA_CUBLAS_COMPUTE_TYPE asks for F32";
    }
    // The host then widens both operands. With quantized weights it still rounds activations to 8 bits.
    if (node.op_params[SUM_PRECISION] == AS_F32 && !format.is_quantized()) {
        return "the node asks for F32";
    }
    const int least = node.op_params[ACTIVATION_PRECISION];
    if (least != ANY && least < (operands == WeightType::BF16  ? AS_BF16
                                 : operands == WeightType::F16 ? AS_F16
                                                               : AS_Q8)) {
        return "the node asks for more precise activations";
    }
    return node.op_params[HINT] == 0 && node.op_params[WEIGHT_PRECISION] == ANY ? nullptr : UNKNOWN_PARAMETERS;
}

bool would_take(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    return survey.target.is_gpu() && is_projection(survey.nodes, node) &&
           attempt([&] { return !obstacle(node, survey.target); }).value_or(false);
}

Take continue_take(const Survey & survey, Take take, int position, const Activations & activations) {
    return continue_group<Kind>(survey, std::move(take), position, activations);
}

extern const Rule RULE{
    "projection",
    false,
    {"MUL_MAT"},
    examine,
    [] { return json::Members{{"projection", json::string(setting())}}; },
    [] { return setting() != "off"; },
    is_weight_type,
};

} // namespace ssd::projection
