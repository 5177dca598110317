// The launcher of skinny experts. It throws an Error when it fails.

#pragma once

#include "matmul/kernels.h"
#include "ops/moe/skinny_experts/plan.h"

namespace ssd::skinny_experts {

// A block writes `out` only in its last launch, which reads nothing but scratch.
inline void run(const Problem & problem, const Plan & plan, const matmul::Context & context) {
    for (size_t i = 0; i < problem.stages.size(); ++i) {
        const bool follows_gate = i > 0 && !problem.is_down(i);
        multiply(product_of(problem, plan, i, context.scratch), plan.stages[i], follows_gate, context);
    }
}

} // namespace ssd::skinny_experts
