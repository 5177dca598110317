// kernels.h for a build without CUDA.

#include "ops/skinny/kernels.h"
#include "runtime/gpu.h"

namespace ssd::cuda {

using skinny::Fence;
using skinny::Routed;

void encode_skinny(const Activations &, const skinny::Plan &, const Fence &, void *, int, void *) {
    refuse_without_cuda();
}

void multiply_skinny(const Activations &, const skinny::Product &, const Routed &, const skinny::Plan &, void *, int,
                     void *) {
    refuse_without_cuda();
}

void finish_skinny(const skinny::Product &, const Routed &, const skinny::Plan &, void *, int, void *) {
    refuse_without_cuda();
}

void multiply_vectors(const Activations &, const skinny::Product &, const Routed &, const skinny::MatvecPlan &,
                      const Fence &, int, void *) {
    refuse_without_cuda();
}

} // namespace ssd::cuda
