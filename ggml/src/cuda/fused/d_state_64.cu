#include "cuda/fused/advance.cuh"
#include "cuda/fused/prepare.cuh"

namespace ssd::cuda::fused {

template void prepare<64>(const Launch &, int, float *, cudaStream_t);
template void advance<64>(const Launch &, const Maps &, int, cudaStream_t);

} // namespace ssd::cuda::fused
