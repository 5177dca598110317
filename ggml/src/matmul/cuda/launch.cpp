#include "matmul/cuda/loops.h"
#include "runtime/cuda/launching.h"
#include "runtime/scratch.h"

namespace ssd::matmul {

void multiply(const Problem & problem, const Plan & plan, bool is_prepared, const Context & context) {
    const cuda::OnDevice device(context.ordinal);
    Context aligned = context;
    aligned.scratch = align_scratch(context.scratch);
    std::visit([&](const auto & layout) { run(layout, problem, plan, is_prepared, aligned); }, plan.layout);
}

} // namespace ssd::matmul
