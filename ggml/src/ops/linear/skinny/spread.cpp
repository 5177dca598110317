// A pass over a graph's steps. Another kernel may leave room for two of `few`'s blocks on some SMs, and for none on
// others. Each later launch then goes where the last left room, so the imbalance lasts. So the first launch of each run
// asks for so much shared memory that an SM holds only one of its blocks, and the next ones fit only beside those.

#include "graph/patterns/products.h"

namespace ssd::linear {

using namespace patterns;

void spread_blocks(const Nodes &, Selection & selection) {
    bool follows_few = false;
    for (const Step * step : selection.steps()) {
        ProductStep * const one = step->as<ProductStep>();
        ProductsStep * const several = step->as<ProductsStep>();
        matmul::Plan * const plan = one ? &one->plan : several ? &several->plans[0] : nullptr;
        const auto * const layout = plan ? std::get_if<matmul::few::Layout>(&plan->layout) : nullptr;
        if (layout && !follows_few && plan->link.least_blocks > 0) {
            plan->link.least_shared_bytes = layout->lone_bytes;
        }
        follows_few = layout;
    }
}

} // namespace ssd::linear
