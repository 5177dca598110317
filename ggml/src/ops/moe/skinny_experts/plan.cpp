#include "ops/moe/skinny_experts/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::skinny_experts {
namespace {

using matmul::Prologue;

// All of a stage that is not in scratch.
matmul::Problem shape_of(const Problem & problem, size_t stage) {
    matmul::Problem p = problem.stages[stage];
    p.routing = problem.routing;
    p.activations = problem.input;
    p.epilogue.raw = p.epilogue.out = problem.out;
    p.epilogue.is_summed = problem.is_down(stage);
    if (problem.is_down(stage)) {
        const int width = p.weights.n_column;
        p.activations = {nullptr, width, p.n_output(), width, stage == 2 ? Prologue::SWIGLU : Prologue::SQUARED_RELU,
                         nullptr, width};
    }
    return p;
}

} // namespace

Plan plan(const Problem & problem, const Card & card) {
    const int n_assignment = problem.routing.n_assignment();
    require(n_assignment <= MOST_ASSIGNMENTS, "its tokens use more than 1024 experts between them");

    Plan p{};
    std::vector<matmul::Plan> best;
    int64_t product_bytes = 0;
    for (size_t i = 0; i < problem.stages.size(); ++i) {
        const matmul::Problem product = shape_of(problem, i);
        require(is_aligned(product.weights.data, 16) && product.weights.expert_bytes % 16 == 0,
                "its experts are not aligned to 16 bytes");
        p.stages.push_back(matmul::plan(product, matmul::Regime::GENERATION, "mma", card));
        best.push_back(matmul::plan(product, matmul::Regime::GENERATION, "auto", card));
        product_bytes = greater(product_bytes, p.stages[i].scratch_bytes);
    }
    if (std::all_of(best.begin(), best.end(), [&](const matmul::Plan & each) { return each.path == best[0].path; })) {
        p.stages = best;
    }

    ScratchCursor scratch;
    scratch.take(product_bytes);
    p.ids = scratch.take(4 * n_assignment);
    p.router_weights = scratch.take(4 * n_assignment);
    for (size_t i = 0; problem.is_block() && i < p.stages.size(); ++i) {
        p.results.push_back(scratch.take(int64_t(4) * n_assignment * problem.stages[i].weights.n_row));
    }
    p.scratch_bytes = scratch.size() + SCRATCH_ALIGNMENT;
    return p;
}

matmul::Problem product_of(const Problem & problem, const Plan & plan, size_t stage, void * scratch) {
    const auto at = [&](int64_t offset) { return reinterpret_cast<float *>(align_scratch(scratch) + offset); };
    matmul::Problem p = shape_of(problem, stage);
    p.snapshot = {reinterpret_cast<int32_t *>(at(plan.ids)), at(plan.router_weights), stage == 0};
    if (problem.is_down(stage)) {
        p.activations.data = at(plan.results[0]);
        p.activations.factor = p.activations.prologue == Prologue::SWIGLU ? at(plan.results[1]) : nullptr;
        p.epilogue.raw = at(plan.results[stage]);
    } else if (problem.is_block()) {
        p.epilogue.raw = p.epilogue.out = at(plan.results[stage]);
    }
    return p;
}

std::string describe(const Problem & problem, const Plan & plan, size_t stage) {
    const matmul::Routing & r = problem.routing;
    const matmul::Weights & w = problem.stages[stage].weights;
    const char * const place = !problem.is_block()          ? "alone"
                               : problem.is_down(stage)     ? "down, then the sum"
                               : problem.stages.size() == 2 ? "up, then a squared ReLU"
                               : stage == 0                 ? "the gate"
                                                            : "up";
    return format("%s: %d of %d experts of %d x %d %s, %d tokens, %s; ", path_name(plan.stages[stage].path), r.n_used,
                  r.n_expert, w.n_row, w.n_column, w.format().name, r.n_token, place) +
           describe_blocks(plan.stages[stage]);
}

} // namespace ssd::skinny_experts
