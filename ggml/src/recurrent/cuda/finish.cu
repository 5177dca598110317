// A mixer's last kernel: the norm, with a block for each row. Further blocks copy the states to the cache.

#include "recurrent/cuda/norm.cuh"
#include "recurrent/kernels.h"
#include "runtime/cuda/launching.h"

namespace ssd::cuda {
namespace {

__global__ void __launch_bounds__(MAX_NORM_THREADS) finish_kernel(const FinishProblem p, int pieces_per_snapshot) {
    if (blockIdx.x < p.n_row) {
        // Last rows first: the scan has just written them, so they are still in the L2 cache.
        const int row = p.n_row - 1 - blockIdx.x;
        const int64_t offset = int64_t(row) * p.length;
        finish_row(p.in + offset, p.weights ? p.weights + row % p.n_group * p.length : nullptr, p.epsilon, p.length,
                   p.out + offset);
        return;
    }
    const int piece = blockIdx.x - p.n_row, k = piece / pieces_per_snapshot;
    const int64_t offset = int64_t(piece % pieces_per_snapshot) * p.length;
    finish_row(p.states + k * p.snapshot_size + offset, nullptr, 0,
               int(lesser<int64_t>(p.length, p.snapshot_size - offset)),
               p.cache + k * p.cache_stride_snapshot + offset);
}

} // namespace

void finish_mixer(const FinishProblem & problem, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const int pieces = int(ceil_div(problem.snapshot_size, problem.length));
    const Grid config{dim3(problem.n_row + problem.n_snapshot * pieces), norm_threads(problem.length), 0,
                      static_cast<cudaStream_t>(stream)};
    config.run(finish_kernel, problem, pieces);
}

} // namespace ssd::cuda
