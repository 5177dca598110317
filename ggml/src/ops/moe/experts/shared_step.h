// A prompt's block with a shared expert. That runs first, on wgmma, and the routed sum then adds its result.

#pragma once

#include "graph/patterns/products.h"
#include "ops/moe/shared.h"

namespace ssd::experts {

class SharedStep {
  public:
    // `routed` are the block's other products, in order. Throws an Error that is UNSUPPORTED where it cannot run.
    SharedStep(moe::SharedExpert shared, const matmul::Activations & x, std::vector<patterns::ProductStep> routed,
               const Card & card);

    void run(const graph::Resources & resources) const;

    int64_t scratch_bytes;

  private:
    moe::SharedExpert shared;
    matmul::Activations x;
    std::vector<patterns::ProductStep> routed;
    std::vector<matmul::Plan> plans; // of its stages
    int64_t results = 0;             // their offset in scratch, after all that the products use
};

} // namespace ssd::experts
