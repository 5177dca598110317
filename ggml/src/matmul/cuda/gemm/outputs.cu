// What follows a 16-bit product of cuBLAS, which has no scale for each token.

#include "arch/tiles.cuh"
#include "matmul/cuda/gemm/slab.h"
#include "runtime/cuda/launching.h"

namespace ssd::matmul::gemm {
namespace {

constexpr int THREADS = 256, QUADS = 4;

__global__ void __launch_bounds__(THREADS) finish_kernel(const Slab slab) {
    const Weights & w = slab.weights;
    const float scale = slab.token_scales[blockIdx.x];
    if (scale == 1 && !slab.epilogue.residual) {
        return;
    }
    const int64_t token = blockIdx.x * slab.out_stride;
    for (int first = threadIdx.x * 4; first < w.n_row; first += QUADS * THREADS * 4) {
        Quad raw[QUADS], residual[QUADS];
        SSD_UNROLL
        for (int i = 0; i < QUADS; ++i) {
            const int row = first + i * THREADS * 4;
            raw[i] = row < w.n_row ? Quad::at(slab.epilogue.raw + token + row) : Quad{};
            residual[i] =
                row < w.n_row && slab.epilogue.residual ? Quad::at(slab.epilogue.residual + token + row) : Quad{};
        }
        SSD_UNROLL
        for (int i = 0; i < QUADS; ++i) {
            SSD_UNROLL
            for (int j = 0; j < 4; ++j) {
                raw[i].v[j] = fmaf(raw[i][j], scale, residual[i][j]);
            }
            if (const int row = first + i * THREADS * 4; row < w.n_row) {
                raw[i].store(slab.epilogue.out + token + row);
            }
        }
    }
}

} // namespace

void finish_outputs(const Slab & slab, cudaStream_t stream) {
    Grid{dim3(slab.n_token), THREADS, 0, stream}.run(finish_kernel, slab);
}

} // namespace ssd::matmul::gemm
