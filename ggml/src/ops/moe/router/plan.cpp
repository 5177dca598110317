#include "ops/moe/router/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::router {

Plan plan(const Problem & p, const Card & card) {
    const Activations & a = p.activations;
    require(p.n_expert <= MOST_EXPERTS, "it has more than 1024 experts");
    require(a.n_column % 4 == 0 && a.n_column <= matmul::MAX_COLUMNS,
            "its rows are longer than 32768, or 4 does not divide their length");
    Plan plan{};
    plan.is_sliced = a.n_token > 1 || p.n_expert > card.n_processor;
    plan.n_slice = plan.is_sliced ? ceil_div(a.n_column, SLICE_COLUMNS) : 1;
    plan.choice_threads = round_up(greater(p.n_expert, 256), 32);
    plan.norm_blocks = p.normed ? ceil_div(a.n_column / 4, plan.choice_threads) : 0;
    plan.first = Link::for_blocks(card, a.n_token,
                                  plan.is_sliced ? plan.n_slice * ceil_div(p.n_expert, SLICE_EXPERTS) : p.n_expert);
    plan.second = Link::for_blocks(card, a.n_token, 1 + plan.norm_blocks);
    plan.scratch_bytes = int64_t(4) * a.n_token * plan.n_slice * (p.n_expert + 1) + SCRATCH_ALIGNMENT;
    return plan;
}

std::string describe(const Problem & p) {
    const char * const gating = p.gating == Gating::SIGMOID   ? "sigmoid"
                                : p.gating == Gating::SOFTMAX ? "softmax"
                                                              : "logit";
    return format("top-k: %d of %d experts by %s, rows of %d, %d tokens%s", p.n_used, p.n_expert, gating,
                  p.activations.n_column, p.activations.n_token, matmul::PROLOGUE_WORDS[int(p.activations.prologue)]);
}

} // namespace ssd::router
