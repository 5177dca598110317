// A pass over a graph's steps. A product whose operand the step before it has left in scratch need not encode it again.

#include "graph/patterns/products.h"

namespace ssd::linear {

using namespace patterns;

void share_operands(const Nodes & nodes, Selection & selection) {
    const Step * before = nullptr;
    for (const Step * step : selection.steps()) {
        ProductStep * const own = step->as<ProductStep>();
        const ProductStep * const last = before ? before->as<ProductStep>() : nullptr;
        if (own) {
            own->finds_operand = last && !own->is_prepared && own->cached_operand &&
                                 own->cached_operand == last->cached_operand &&
                                 own->plan.encoding == last->plan.encoding &&
                                 !selection.is_written(nodes, *own->cached_operand, before->position, step->position);
        }
        before = step;
    }
}

} // namespace ssd::linear
