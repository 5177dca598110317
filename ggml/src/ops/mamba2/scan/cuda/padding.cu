// Zeroes y for the tokens of a ragged batch that are in no sequence. Only the device knows which those are.

#include "arch/rows.cuh"
#include "ops/mamba2/scan/cuda/paths.h"
#include "runtime/cuda/launching.h"

namespace ssd::cuda {
namespace {

constexpr int THREADS = 256, MOST_BLOCKS = 128;

__global__ void __launch_bounds__(THREADS) padding_kernel(const ScanProblem p) {
    for (int token = blockIdx.x; token < p.n_token; token += gridDim.x) {
        for (int i = p.is_padding(token) ? threadIdx.x : INT32_MAX; i < p.n_head * p.head_dim; i += THREADS) {
            store_value(p.y, token * p.y.stride_token + i, 0);
        }
    }
}

} // namespace

void zero_padding(const ScanProblem & problem, cudaStream_t stream) {
    if (problem.cu_seqlens && problem.n_token > 0) {
        Grid{dim3(lesser(problem.n_token, MOST_BLOCKS)), THREADS, 0, stream}.run(padding_kernel, problem);
    }
}

} // namespace ssd::cuda
