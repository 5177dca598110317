// kernels.h for a build without CUDA.

#include "matmul/few_grouped.h"
#include "matmul/kernels.h"
#include "runtime/gpu.h"

namespace ssd::matmul {

bool can_multiply(const Problem &, const Plan &, int) { cuda::refuse_without_cuda(); }
void multiply(const Problem &, const Plan &, bool, const Context &) { cuda::refuse_without_cuda(); }
void multiply(const std::vector<Problem> &, const std::vector<Plan> &, const Context &) { cuda::refuse_without_cuda(); }
void few_grouped::multiply(const std::vector<Product> &, const Layout &, const Context &) {
    cuda::refuse_without_cuda();
}

} // namespace ssd::matmul
