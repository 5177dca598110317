#include "ops/mamba2/scan/cuda/fused/scan.cuh"

namespace ssd::cuda::fused {

template void scan<64>(const ScanProblem &, const ScanPlan &, char *, cudaStream_t);

} // namespace ssd::cuda::fused
