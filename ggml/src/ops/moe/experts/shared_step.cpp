#include "ops/moe/experts/shared_step.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::experts {

using patterns::ProductStep;

SharedStep::SharedStep(moe::SharedExpert expert, const matmul::Activations & x, std::vector<ProductStep> others,
                       const Card & card)
    : shared(std::move(expert)), x(x), routed(std::move(others)) {
    const moe::SharedProducts products(shared, x, moe::PLANNED_MEMORY);
    for (size_t i = 0; i < shared.stages.size(); ++i) {
        const matmul::Problem & p = i < products.ups.size() ? products.ups[i] : products.down;
        plans.push_back(matmul::plan(p, matmul::Regime::PROMPT, "wgmma", card));
        require(x.n_token <= plans[i].slab_tokens, "it has too many tokens");
        results = greater(results, plans[i].scratch_bytes);
    }
    const std::vector<matmul::Plan> ups = plan_side_by_side(products.ups, {plans.begin(), plans.end() - 1});
    std::copy(ups.begin(), ups.end(), plans.begin());
    for (const ProductStep & step : routed) {
        results = greater(results, step.plan.scratch_bytes);
    }
    results = round_up(results, SCRATCH_ALIGNMENT);
    scratch_bytes = results + products.bytes + SCRATCH_ALIGNMENT;
    require(scratch_bytes <= matmul::SCRATCH_LIMIT, "its shared expert would take more than 255 MB of scratch");
}

void SharedStep::run(const graph::Resources & r) const {
    const matmul::Context context = ProductStep::context_of(r);
    moe::SharedProducts products(shared, x, align_scratch(r.scratch) + results);
    products.fold_token_gate();
    for (size_t i = 0; i < products.ups.size(); ++i) {
        multiply(products.ups[i], plans[i], i > 0, context);
    }
    multiply(products.down, plans.back(), false, context);
    for (ProductStep step : routed) {
        step.problem.epilogue.residual = step.problem.epilogue.is_summed ? products.down.epilogue.out : nullptr;
        step.run(r);
    }
}

} // namespace ssd::experts
