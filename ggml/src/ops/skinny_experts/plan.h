// Lays out the routed experts of few tokens as skinny products. Pure.

#pragma once

#include "ops/skinny/matvec_plan.h"
#include "ops/skinny/plan.h"
#include "ops/skinny/problem.h"

#include <vector>

namespace ssd::skinny_experts {

constexpr int MOST_ASSIGNMENTS = 1024; // each warp reads all their ids

// One product alone, or a whole routed block.
struct Problem {
    experts::Routing routing;
    Activations input; // a row for each token, or for each assignment
    // The one product; or up and down, with a squared ReLU between; or the gate, up and down.
    std::vector<experts::Matrices> stages;
    const float * router_weights; // of a block
    float * out;                  // a row for each assignment; of a block, for each token

    bool is_block() const { return stages.size() > 1; }
};

struct Plan {
    struct Stage {
        skinny::Plan product;
        std::optional<skinny::MatvecPlan> matvec; // all stages have one or none. It is used in place of `product`.
        int64_t result; // of a block: float [n_assignment][n_row] in scratch, after all that the products use
    };

    std::vector<Stage> stages;
    int64_t ids, router_weights; // of a block of matvecs: their copies in scratch
    int64_t scratch_bytes;

    const char * path() const { return stages[0].matvec ? skinny::MatvecPlan::PATH : skinny::Plan::PATH; }
    bool sums_in_product() const { return !stages.back().matvec || stages.back().matvec->n_segment > 1; }
};

// What a block's down product reads, from the results of the stages before it.
Activations hidden_of(const Problem & problem, const float * first, const float * second);
skinny::Product product_of(const experts::Matrices & matrices, float * out);

// Throws an Error that is UNSUPPORTED where it cannot run the problem.
Plan plan(const Problem & problem, const Card & card);
std::string describe(const Problem & problem, const Plan & plan, size_t stage);

} // namespace ssd::skinny_experts
