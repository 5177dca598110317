#include "ops/skinny_experts/plan.h"

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace ssd::skinny_experts {
namespace {

constexpr int MOST_MATVEC_TOKENS = 8;

// A block's down product adds up the token's experts, where its threads can cover a row of each.
void add_matvecs(Plan & plan, const Problem & problem, const Card & card) {
    const experts::Routing & r = problem.routing;
    std::vector<std::optional<skinny::MatvecPlan>> found;
    for (const experts::Matrices & m : problem.stages) {
        const skinny::Product product = product_of(m, nullptr);
        const bool is_down = problem.is_block() && &m == &problem.stages.back();
        const auto summing =
            is_down ? plan_matvec(m.n_column, product, r.n_token, r.n_token, r.n_used, card) : std::nullopt;
        if (!found.emplace_back(summing ? summing
                                        : plan_matvec(m.n_column, product, r.n_token, r.n_assignment(), 1, card))) {
            return;
        }
    }
    for (size_t i = 0; i < found.size(); ++i) {
        plan.stages[i].matvec = found[i];
    }
}

} // namespace

Activations hidden_of(const Problem & problem, const float * first, const float * second) {
    const int width = problem.stages[0].n_row;
    const bool is_gated = problem.stages.size() == 3;
    return {first,
            width,
            problem.routing.n_assignment(),
            width,
            is_gated ? Activations::SWIGLU : Activations::SQUARED_RELU,
            is_gated ? second : nullptr,
            width,
            0,
            0};
}

skinny::Product product_of(const experts::Matrices & m, float * out) {
    return {{m.weights, m.type, m.n_row, m.row_bytes, out, out, nullptr, nullptr, m.codebook}};
}

Plan plan(const Problem & problem, const Card & card) {
    const int n_assignment = problem.routing.n_assignment();
    require(n_assignment <= MOST_ASSIGNMENTS, "its tokens use more than 1024 experts between them");

    Plan p{};
    int64_t product_bytes = 0;
    for (const experts::Matrices & m : problem.stages) {
        require(is_aligned(m.weights, 16) && m.expert_bytes % 16 == 0, "its experts are not aligned to 16 bytes");
        const bool is_down = problem.is_block() && &m == &problem.stages.back();
        const Activations rows = is_down ? hidden_of(problem, nullptr, nullptr) : problem.input;
        p.stages.push_back({skinny::plan(rows, product_of(m, nullptr), n_assignment, card), std::nullopt, 0});
        product_bytes = greater(product_bytes, p.stages.back().product.scratch_bytes);
    }
    // So few tokens seldom share an expert, and the host too would read it for each.
    if (problem.routing.n_token <= MOST_MATVEC_TOKENS) {
        add_matvecs(p, problem, card);
    }

    ScratchCursor scratch;
    scratch.take(product_bytes);
    p.ids = scratch.take(4 * n_assignment);
    p.router_weights = scratch.take(4 * n_assignment);
    for (size_t i = 0; problem.is_block() && i < p.stages.size(); ++i) {
        p.stages[i].result = scratch.take(int64_t(4) * n_assignment * problem.stages[i].n_row);
    }
    p.scratch_bytes = scratch.size() + SCRATCH_ALIGNMENT;
    return p;
}

std::string describe(const Problem & problem, const Plan & plan, size_t stage) {
    const experts::Routing & r = problem.routing;
    const experts::Matrices & m = problem.stages[stage];
    const char * const place = !problem.is_block()                  ? "alone"
                               : stage + 1 == problem.stages.size() ? "down, then the sum"
                               : problem.stages.size() == 2         ? "up, then a squared ReLU"
                               : stage == 0                         ? "the gate"
                                                                    : "up";
    return format("%s: %d of %d experts of %d x %d %s, %d tokens, %s; ", plan.path(), r.n_used, r.n_expert, m.n_row,
                  m.n_column, weight_format(int(m.type))->name, r.n_token, place) +
           (plan.stages[stage].matvec ? describe(*plan.stages[stage].matvec) : describe(plan.stages[stage].product));
}

} // namespace ssd::skinny_experts
