// The launcher of skinny experts. It throws an Error when it fails.

#pragma once

#include "ops/moe/skinny_experts/plan.h"
#include "runtime/scratch.h"

namespace ssd::skinny_experts {

// A block writes `out` only in its last launch, which reads nothing but scratch and the residuals.
inline void run(const Problem & problem, const Plan & plan, const matmul::Context & context) {
    if (plan.path == matmul::Path::FEW) {
        const Launches launches(problem, align_scratch(context.scratch));
        for (size_t i = 0; i < plan.launches.size(); ++i) {
            multiply(launches.products[i], plan.launches[i], context);
        }
        return;
    }
    const Rounds rounds(problem, plan.path, align_scratch(context.scratch) + plan.results);
    if (rounds.shared && plan.path == matmul::Path::SPLIT_K) {
        rounds.shared->launch_token_gate(plan.rounds[0][0].link, context);
    }
    for (size_t i = 0; i < plan.rounds.size(); ++i) {
        multiply(rounds.products[i], plan.rounds[i], context);
    }
}

} // namespace ssd::skinny_experts
