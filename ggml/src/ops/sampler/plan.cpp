#include "ops/sampler/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::sampler {

Plan plan(const Program & p, const Card & card) {
    const int n_slice = ceil_div(p.n_logit, SLICE);
    require(n_slice * p.n_kept <= SLICE, "its vocabulary is too large");
    return {n_slice, Link::of_any_size(card), 8 * MOST_ROWS * (n_slice * p.n_kept + 1) + SCRATCH_ALIGNMENT};
}

std::string describe(const Program & p) {
    return format("top-k: %d of %d logits%s, and %d more nodes", p.n_kept, p.n_logit, p.n_bias ? " with biases" : "",
                  p.n_instruction);
}

} // namespace ssd::sampler
