// A block takes one token and holds it in registers: it applies the function, finds a scale, and encodes the result.

#include "arch/ptx/barrier.cuh"
#include "matmul/cuda/gemm/slab.h"
#include "matmul/cuda/gemm/tokens.cuh"
#include "runtime/cuda/launching.h"
#include "weights/fp8.cuh"

namespace ssd::matmul::gemm {
namespace {

static_assert(STEP == 4 * WARP);

// A warp has one step.
SSD_DEVICE void store_tiled(char * tiles, int token, int column, int n_step, const Quad & v, float factor) {
    const uint32_t even = bits_of(__floats2half2_rn(v[0] * factor, v[2] * factor));
    const uint32_t odd = bits_of(__floats2half2_rn(v[1] * factor, v[3] * factor));
    const int q = lane() / 8, s = lane() % 8;
    const uint32_t other = __shfl_xor_sync(ALL_LANES, q % 2 ? even : odd, 8);
    char * to = tiles + tiled_offset(token, column / STEP * STRIPS + s, q % 2, n_step) + q / 2 * 8;
    *reinterpret_cast<uint2 *>(to) = q % 2 ? uint2{other, odd} : uint2{even, other};
}

template <int N>
__global__ void __launch_bounds__(MAX_TOKEN_THREADS) encode_kernel(const Activations a, const Slab slab) {
    ptx::release_next_launch();
    ptx::await_previous_launch();
    // Last tokens first: they were written last, so they may still be in the L2 cache.
    const int token = gridDim.x - 1 - blockIdx.x;
    for (int i = threadIdx.x; token == 0 && i < slab.n_processor * CONSUMER_WARPS; i += blockDim.x) {
        slab.flags[i] = 0;
    }

    Quad values[N];
    const float largest = load_token(values, a, token);

    float scale = Scale(largest).value() * (1 / F16_RANGE);
    if (slab.encoding == Encoding::FP8_ROWS) {
        scale = fp8_scale(largest);
    } else if (slab.encoding == Encoding::BF16_ROWS ||
               (slab.encoding == Encoding::F16_ROWS && needs_no_scale(largest))) {
        scale = 1;
    }
    if (threadIdx.x == 0) {
        slab.token_scales[token] = scale;
    }

    const float factor = 1 / scale;
    const int n_step = ceil_div(a.n_column, STEP);
    SSD_UNROLL
    for (int i = 0; i < N; ++i) {
        const Quad & v = values[i];
        const int64_t quad = (int64_t(token) * a.n_column + column_of(i)) / 4;
        if (slab.encoding == Encoding::F16_TILES) {
            if (column_of(i) < n_step * STEP) {
                store_tiled(slab.activations, token, column_of(i), n_step, v, factor);
            }
        } else if (column_of(i) >= a.n_column) {
            continue;
        } else if (slab.encoding == Encoding::FP8_ROWS) {
            reinterpret_cast<uint32_t *>(slab.activations)[quad] = to_fp8(v, factor);
        } else {
            const auto pair = [&](int j) {
                return slab.encoding == Encoding::BF16_ROWS
                           ? bits_of(__floats2bfloat162_rn(v[j], v[j + 1]))
                           : bits_of(__floats2half2_rn(v[j] * factor, v[j + 1] * factor));
            };
            reinterpret_cast<uint2 *>(slab.activations)[quad] = {pair(0), pair(2)};
        }
    }
}

} // namespace

void encode_activations(const Activations & activations, const Slab & slab, cudaStream_t stream) {
    const TokenBlock block(activations.n_column);
    const Grid config{dim3(slab.n_token), block.n_thread, 0, stream, slab.dependent_launch};
    config.run(block.n_quad == 4 ? encode_kernel<4> : encode_kernel<8>, activations, slab);
}

} // namespace ssd::matmul::gemm
