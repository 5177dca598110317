// Finds the scale of each token that was handed over, and rescales the strips that have another.

#include "matmul/cuda/epilogue.cuh"

namespace ssd::matmul::gemm {
namespace {

constexpr int THREADS = 1024, STRIPS_AT_ONCE = THREADS / NOTED_TOKENS;

SSD_DEVICE void rescale(uint4 & eighth, float factor) {
    const auto pair = [&](uint32_t word) {
        return round_pair<GGML_SSD_F16>(widen(uint16_t(word), GGML_SSD_F16) * factor,
                                        widen(uint16_t(word >> 16), GGML_SSD_F16) * factor);
    };
    const uint4 words = eighth;
    eighth = {pair(words.x), pair(words.y), pair(words.z), pair(words.w)};
}

__global__ void __launch_bounds__(THREADS) settle_kernel(const Slab slab) {
    __shared__ uint32_t of_token[NOTED_TOKENS];
    ptx::release_next_launch();
    if (threadIdx.x < NOTED_TOKENS) {
        of_token[threadIdx.x] = 0;
    }
    __syncthreads();
    ptx::await_previous_launch();

    const int n_step = ceil_div(slab.weights.n_column, STEP), own = threadIdx.x % NOTED_TOKENS;
    const int first_token = blockIdx.x * NOTED_TOKENS, token = first_token + own;
    const int first_strip = threadIdx.x / NOTED_TOKENS,
              n_strip = token < slab.activations.n_token ? n_step * STRIPS : 0;
    const auto of_strip = [&](int strip) -> uint32_t {
        return largest_of(slab.taken, first_token, strip, n_step)[own];
    };

    uint32_t largest = 0;
#pragma unroll 8
    for (int strip = first_strip; strip < n_strip; strip += STRIPS_AT_ONCE) {
        largest = max(largest, of_strip(strip));
    }
    SSD_UNROLL
    for (int distance = NOTED_TOKENS; distance < WARP; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    }
    if (lane() < NOTED_TOKENS) {
        atomicMax(of_token + own, largest);
    }
    __syncthreads();

    const float factor = factor_for(of_token[own]);
    if (first_strip == 0) {
        slab.at<float>(slab.layout.token_scales)[token] = 1 / factor;
    }
    for (int strip = first_strip; strip < n_strip; strip += STRIPS_AT_ONCE) {
        if (const uint32_t noted = of_strip(strip); noted != 0 && factor_for(noted) != factor) {
            uint4 * const halves =
                reinterpret_cast<uint4 *>(slab.taken.tiles + tiled_offset(token, strip, token % 2, n_step));
            rescale(halves[0], factor / factor_for(noted));
            rescale(halves[1], factor / factor_for(noted));
        }
    }
}

} // namespace

void settle_operands(const Slab & slab) {
    slab.grid(ceil_div(slab.activations.n_token, NOTED_TOKENS), THREADS).run(settle_kernel, slab);
}

} // namespace ssd::matmul::gemm
