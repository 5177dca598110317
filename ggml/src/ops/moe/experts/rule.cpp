// The rule for MUL_MAT_ID in prefill. It takes as much of the routed block as is safe, down to the node alone.
//
// What passes from one launch to the next lies in the memory that the host has set aside for those nodes' F32 results.

#include "ops/moe/experts/rule.h"

#include "graph/tuned.h"
#include "matmul/kernels.h"
#include "ops/moe/ending.h"
#include "ops/moe/experts/shared_step.h"
#include "ops/moe/proofs.h"
#include "runtime/settings.h"

namespace ssd::experts {
namespace {

using namespace moe;

constexpr int64_t LEAST_WEIGHTS = 1 << 26; // of the experts in use; fewer leave SMs idle

// By `ggml-ssd bench --experts` on an H200. IQ4's table is slow to decode, and draws level with the host at 128 tokens.
constexpr int least_tokens(WeightType type, int64_t n_weight) {
    return type == WeightType::IQ4_NL || type == WeightType::IQ4_XS ? 256 : n_weight < 2 * LEAST_WEIGHTS ? 128 : 32;
}

const std::initializer_list<std::string_view> VALUES = {"auto", "on", "off", "wgmma", "mma", "int8"};

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_EXPERTS", VALUES);
    return read;
}

bool has_engine(std::string_view name) { return is_engine_among(VALUES, name); }

int64_t tokens_of_expert(const Tensor & node) { return node.ne[1] * node.ne[2] / node.src[WEIGHTS]->ne[2]; }

// The setting or the record's engine, for a product that has no obstacle.
std::string_view choice_for(const Tensor & node, Target & target) {
    const char * const type = weight_format(node.src[WEIGHTS]->type)->name;
    const std::string_view choice = engine_for(target, "experts", type, tokens_of_expert(node), setting());
    return choice == "int8" && !allows_activations(node, AS_Q8) ? "on" : choice;
}

const char * obstacle(const Tensor & node, Target & target) {
    if (setting() == "off") {
        return "GGML_SSD_EXPERTS is off";
    }
    const Tensor & weights = *node.src[WEIGHTS];
    const WeightFormat * format = weight_format(weights.type);
    if (!format || !format->is_staged()) {
        return NO_KERNEL;
    }
    if (const char * reason = why_too_precise(node, *format, WeightType::BF16)) {
        return reason;
    }
    if (!has_only(node, OPERANDS, PARAMETERS)) {
        return UNKNOWN_PARAMETERS;
    }
    if (setting() != "auto") {
        return nullptr;
    }
    if (format->type == WeightType::F32 || format->type == WeightType::IQ1_M) {
        return "the host is more precise for this type of weights";
    }
    const int64_t n_read = lesser(weights.ne[2], node.ne[1] * node.ne[2]) * weights.ne[1] * weights.ne[0];
    if (finding_for(target, "experts", format->name) || !target.card().has_built_in_costs()) {
        if (const char * reason = why_not_faster(target, "experts", format->name, tokens_of_expert(node))) {
            return reason;
        }
    } else if (node.ne[2] < least_tokens(format->type, n_read)) {
        return "the host is faster for so few tokens";
    }
    return n_read < LEAST_WEIGHTS ? "the host is faster for so small a product" : nullptr;
}

// The block from its first product on. Each part may be missing but `down`, which is that product if it stands alone.
struct Block {
    std::optional<Hidden> hidden;
    Stage down;
    std::optional<Sum> sum;
    int at_unsummed = -1; // the node whose memory holds the down stage's rows
    Ending ending = Ending();
};

// The first steps make the hidden rows, and the last does all the rest. With a shared expert there is one step.
enum Phase { FIRST_ROUTING, FIRST_PRODUCTS, ROUTING, DOWN, SUMMING };

class Planner {
  public:
    Planner(const Survey & survey, int position)
        : survey(survey), nodes(survey.nodes), first(position), routing(routing_of(nodes[first])),
          input(input_of(nodes[first])), choice(choice_for(nodes[first], survey.target)) {}

    Verdict run() const {
        const Stage whole = whole_stage(nodes, first);
        plan_of(whole.problem, input);
        const char * reason = nullptr;
        for (const std::optional<Block> & start : {attempt([&] { return with_hidden(whole); }).value_or(std::nullopt),
                                                   {{{}, whole, {}}},
                                                   {{{}, bare_stage(nodes, first), {}}}}) {
            for (const Block & block : start ? with_sums(*start) : std::vector<Block>{}) {
                Claim claim = claim_of(block);
                if ((reason = survey.obstacle(claim))) {
                    continue;
                }
                if (!block.ending.shared) {
                    return take(block, std::move(claim));
                }
                if (std::optional<Take> whole_take = attempt([&] { return take(block, std::move(claim)); })) {
                    return std::move(*whole_take);
                }
            }
        }
        return reason;
    }

  private:
    // Throws an Error where the card cannot run it.
    matmul::Plan plan_of(matmul::Problem problem, const Activations & activations) const {
        problem.routing = routing;
        problem.activations = activations;
        return plan(problem, matmul::Regime::PROMPT, choice, survey.target.card());
    }

    // The products of a block share their routing and their operands, and so their engine.
    bool may_join(const Tensor & product) const {
        return !obstacle(product, survey.target) && choice_for(product, survey.target) == choice;
    }

    int64_t hidden_bytes(const Hidden & hidden) const {
        return routing.n_assignment() * matmul::grouped::operand_pitch(hidden.products[0].weights.n_row) * 2;
    }

    // What the down stage reads.
    Activations rows_of(const Block & block) const {
        if (!block.hidden) {
            return input;
        }
        Activations rows{floats(nodes[block.hidden->last()]), 0, routing.n_assignment(),
                         block.down.problem.weights.n_column};
        rows.is_handed_over = true;
        return rows;
    }

    std::optional<Block> with_hidden(const Stage & stage) const {
        const std::optional<Hidden> hidden = hidden_after(nodes, stage);
        const Tensor * down = hidden ? down_after(nodes, *hidden) : nullptr;
        if (!down || !may_join(*down) || !may_join(*hidden->stages.back().product) ||
            hidden_bytes(*hidden) > lesser(4 * nodes[hidden->last()].n_element(), matmul::grouped::MAX_OPERAND_BYTES)) {
            return std::nullopt;
        }
        // A gate is rounded on its way, which with exact weights would leave us behind the host.
        if (hidden->products.size() > 1 && stage.problem.weights.type == WeightType::BF16) {
            return std::nullopt;
        }
        const Block block{hidden, whole_stage(nodes, nodes.position_of(*down, hidden->last())), {}};
        for (const matmul::Problem & product : hidden->products) {
            plan_of(product, input);
        }
        plan_of(block.down.problem, rows_of(block));
        return block;
    }

    // The rule for projections takes a larger one, and hands a squared ReLU's operands over.
    bool suits(const SharedExpert & shared, const Block & block) const {
        constexpr int64_t MOST_WEIGHTS = 1 << 22;
        const auto fits = [](const matmul::Problem & p) {
            return p.weights.format().is_scalar_quantized() &&
                   int64_t(p.weights.n_row) * p.weights.n_column <= MOST_WEIGHTS;
        };
        return block.hidden && setting() != "mma" && survey.target.card().has_wgmma() &&
               !is_found_wrong(survey.target, "projection") &&
               std::all_of(shared.stages.begin(), shared.stages.end(), fits);
    }

    // The ways to end the block, the best first.
    std::vector<Block> with_sums(Block block) const {
        std::vector<Block> ways;
        block.at_unsummed = block.down.last();
        if (const std::optional<Sum> sum = sum_after(nodes, block.down)) {
            for (const Ending & ending : endings_after(nodes, nodes[first], sum->last())) {
                if (!ending.shared || suits(ending.shared, block)) {
                    ways.push_back({block.hidden, block.down, sum, block.at_unsummed, ending});
                    ways.push_back({block.hidden, block.down, sum, sum->positions.front(), ending});
                }
            }
        }
        block.ending = Ending(block.down.last());
        ways.push_back(std::move(block));
        return ways;
    }

    static int last_of(const Block & block) { return block.ending.last; }
    static int first_step_of(const Block & block) {
        return block.hidden && !block.ending.shared ? block.hidden->last() : last_of(block);
    }

    // Work of others between those steps may be another take's, which would use scratch.
    bool keeps_routing(const Block & block, const Claim & claim) const {
        int position = block.hidden ? first_step_of(block) : -1;
        while (position >= 0 && position < last_of(block) && claim.has(position)) {
            position = nodes.next_work(position);
        }
        return position == last_of(block);
    }

    Claim claim_of(const Block & block) const {
        Claim claim;
        const int last = last_of(block);
        const auto add_stage = [&](const Stage & stage, int at_step, Span phases) {
            claim.add_nodes(stage.positions, last);
            const Span span = Span::of({stage.positions.front(), at_step});
            claim.reads(nodes.range(*stage.product->src[IDS]), span, {phases.first, phases.first});
            for (const Tensor * constant : stage.constants) {
                claim.reads(nodes.range(*constant), span, phases);
            }
        };

        const int at_input = first_step_of(block), reading = block.hidden ? FIRST_ROUTING : ROUTING;
        int earliest = first;
        for (const int position : block.ending.positions) {
            earliest = lesser(earliest, position);
        }
        claim.reads(nodes.range(*nodes[first].src[ROWS]), {earliest, at_input}, {reading, reading});
        if (block.hidden) {
            claim.add_nodes(block.hidden->positions, last);
            for (const Stage & stage : block.hidden->stages) {
                add_stage(stage, at_input, {FIRST_ROUTING, FIRST_PRODUCTS});
            }
            const char * const rows = nodes[block.hidden->last()].data;
            claim.writes({rows, rows + hidden_bytes(*block.hidden)}, {block.hidden->last(), last},
                         {FIRST_PRODUCTS, DOWN});
        }
        add_stage(block.down, last, {ROUTING, DOWN});
        claim.writes(nodes.range(nodes[block.at_unsummed]), {block.at_unsummed, last}, {DOWN, SUMMING});
        if (block.sum) {
            claim.add_nodes(block.sum->positions, last);
            claim_ending(claim, nodes, block.ending, {FIRST_ROUTING, SUMMING});
            const bool is_early = keeps_routing(block, claim);
            claim.reads(nodes.range(*block.sum->router_weights),
                        {lesser(is_early ? at_input : last, block.sum->positions.front()), last},
                        {is_early ? FIRST_ROUTING : ROUTING, ROUTING});
        }
        return claim;
    }

    // Gives the product all that it needs to run, and counts it. A merged gate has two lines, and one count.
    ProductStep ready(Take & take, matmul::Problem problem, const Activations & activations,
                      const float * router_weights, bool is_counted = true) const {
        const matmul::Plan chosen = plan_of(problem, activations);
        problem.routing = routing;
        problem.routing.weights = router_weights;
        problem.activations = activations;
        add_codebook(survey, problem.weights);
        survey.target.require_scratch(chosen.scratch_bytes);
        take.counts.push_back({"experts", is_counted ? path_name(chosen.path) : nullptr,
                               settings().log ? describe(problem, chosen) : ""});
        return {problem, chosen};
    }

    Take take(const Block & block, Claim claim) const {
        Take take{std::move(claim), {}, {}, may_replay(routing.n_token)};
        const bool is_routed = keeps_routing(block, take.claim);
        const float * const router_weights = block.sum ? floats(*block.sum->router_weights) : nullptr;
        std::vector<matmul::Problem> problems;
        std::vector<ProductStep> steps;
        if (block.hidden) {
            for (const Stage & stage : block.hidden->stages) {
                survey.target.prove_layout(*stage.product->src[WEIGHTS]);
            }
            for (matmul::Problem product : block.hidden->products) {
                product.epilogue.raw = product.epilogue.out = floats(nodes[block.hidden->last()]);
                ProductStep step = ready(take, product, input, is_routed ? router_weights : nullptr,
                                         problems.size() < block.hidden->stages.size());
                step.is_prepared = !problems.empty();
                problems.push_back(step.problem);
                steps.push_back(step);
            }
        }

        matmul::Problem last = block.down.problem;
        last.epilogue.raw = floats(nodes[block.at_unsummed]);
        fold(last.epilogue, nodes, block.ending);
        last.epilogue.is_summed = block.sum.has_value();
        // With BF16 weights or in int8 our products are no finer than the host's, so they can bear no more rounding.
        const bool is_finer = last.weights.type != WeightType::BF16 && choice != "int8";
        last.epilogue.output = block.sum && is_finer ? Output::BF16 : Output::F32;
        ProductStep down = ready(take, last, rows_of(block), router_weights);
        down.is_prepared = is_routed;
        steps.push_back(down);
        survey.target.prove_layout(*block.down.product->src[WEIGHTS]);
        problems.push_back(down.problem);
        const SharedExpert shared = ready_shared(survey, block.ending);
        if (shared) {
            SharedStep all(shared, input, std::move(steps), survey.target.card());
            survey.target.require_scratch(all.scratch_bytes);
            take.steps.emplace_back(last_of(block), std::move(all));
            take.counts.back().plan += settings().log ? describe(shared) : "";
        } else {
            for (const ProductStep & step : steps) {
                take.steps.emplace_back(&step == &steps.back() ? last_of(block) : first_step_of(block), step);
            }
        }
        prove(survey.target, down.plan, problems, shared);
        return take;
    }

    const Survey & survey;
    const Nodes & nodes;
    const int first;
    const Routing routing;
    const Activations input;
    const std::string_view choice;
};

Verdict examine(const Survey & survey, int position) {
    const Tensor & node = survey.nodes[position];
    if (node.ne[2] <= DECODE_TOKENS) {
        return {};
    }
    const char * reason = obstacle(node, survey.target);
    return reason ? reason : Planner(survey, position).run();
}

} // namespace

bool leaves_to_skinny(int64_t n_token) {
    return setting() == "auto" || (setting() != "off" && n_token <= DECODE_TOKENS);
}

extern const Rule RULE{
    "experts",      false,   {"MUL_MAT_ID"}, examine, setting, [] { return setting() != "off"; },
    is_weight_type, nullptr, has_engine,
};

} // namespace ssd::experts
