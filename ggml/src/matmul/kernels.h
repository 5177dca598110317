// Runs a product as its plan says. Each function throws an Error when it fails.

#pragma once

#include "matmul/plan.h"

namespace ssd::matmul {

// Where the launches go. `tickets` are the stream's: see graph::Resources.
struct Context {
    void * scratch;
    unsigned * tickets;
    int ordinal;
    void * stream;
};

// Whether the toolkit and cuBLASLt have the kernels that the plan needs.
bool can_multiply(const Problem & problem, const Plan & plan, int ordinal);

// With `is_prepared`, the last work in scratch was a product with the same routing, and with the same activations in
// one slab and this encoding, unless they are handed over.
//
// In generation a product reads its weights and its routing as earlier launches run, so those must not write them: but
// see RoutingSnapshot. A product that is summed writes `out` only in its last launch.
void multiply(const Problem & problem, const Plan & plan, bool is_prepared, const Context & context);

// Those of plan_together(). Of the grouped ones, all that need the routing snapshot taken must say so, and come first.
void multiply(const std::vector<Problem> & problems, const std::vector<Plan> & plans, const Context & context);

} // namespace ssd::matmul
