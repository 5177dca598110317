// Rewrites a slab of weights in scratch, for the paths that cannot read them as they are stored.

#include "arch/reductions.cuh"
#include "arch/rows.cuh"
#include "matmul/cuda/slab.h"
#include "weights/formats.cuh"
#include "weights/fp8.cuh"

namespace ssd::matmul::gemm {
namespace {

constexpr int THREADS = 256;

template <class Format> SSD_DEVICE Codes<__half> decode_quarter(const Weights & w, int64_t row, int index) {
    const char * pieces[Format::N_PIECE];
    SSD_UNROLL
    for (int i = 0; i < Format::N_PIECE; ++i) {
        pieces[i] = w.data + row * w.row_bytes + Format::piece(i, index / 4).offset;
    }
    return Format::template decode<__half>(pieces, {index / 4, index % 4, w.codebook});
}

// A thread decodes 32 weights. They pass through shared memory, so that a warp writes whole lines.
template <class Format> __global__ void __launch_bounds__(THREADS) dequantize_kernel(const Slab slab) {
    __shared__ uint4 staged[THREADS * 5];
    const int per_row = slab.weights.n_column / QUARTER, total = slab.weights.n_row * per_row;
    const int first = blockIdx.x * THREADS, own = first + threadIdx.x;
    if (own < total) {
        const Codes<__half> codes = decode_quarter<Format>(slab.weights, own / per_row, own % per_row);
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            staged[threadIdx.x * 5 + i] = codes.eight(i);
        }
    }
    __syncthreads();
    SSD_UNROLL
    for (int pass = 0; pass < 4; ++pass) {
        if (const int i = pass * THREADS + threadIdx.x; first + i / 4 < total) {
            slab.at<uint4>(slab.layout.weights)[first * 4 + i] = staged[i / 4 * 5 + i % 4];
        }
    }
}

struct SixteenBits {};

template <class Format> SSD_DEVICE void read_quarter(Quad (&values)[8], const Weights & w, int64_t row, int index) {
    if constexpr (std::is_same_v<Format, SixteenBits>) {
        uint32_t words[16];
        load_words<16, 16>(words, w.data + row * w.row_bytes + index * QUARTER * 2);
        SSD_UNROLL
        for (int i = 0; i < QUARTER; ++i) {
            values[i / 4].v[i % 4] =
                widen(uint16_t(words[i / 2] >> i % 2 * 16), w.type == WeightType::F16 ? GGML_SSD_F16 : GGML_SSD_BF16);
        }
    } else {
        const Codes<__half> codes = decode_quarter<Format>(w, row, index);
        SSD_UNROLL
        for (int i = 0; i < QUARTER; ++i) {
            values[i / 4].v[i % 4] = __half2float(half_of(codes.pair(i / 4, i & 2, (i & 2) + 1) >> i % 2 * 16));
        }
    }
}

// A block takes one row, and a thread 32 weights.
template <class Format> __global__ void __launch_bounds__(MAX_COLUMNS / QUARTER) quantize_kernel(const Slab slab) {
    const bool is_real = threadIdx.x * QUARTER < slab.weights.n_column;
    Quad values[8] = {};
    if (is_real) {
        read_quarter<Format>(values, slab.weights, blockIdx.x, threadIdx.x);
    }
    const float scale = fp8_scale(over_block<warp_max>(largest_magnitude(values))), factor = 1 / scale;
    if (threadIdx.x == 0) {
        slab.at<float>(slab.layout.row_scales)[blockIdx.x] = scale;
    }
    uint4 * out = slab.at<uint4>(slab.layout.weights + int64_t(blockIdx.x) * slab.weights.n_column) + threadIdx.x * 2;
    SSD_UNROLL
    for (int h = 0; is_real && h < 2; ++h) {
        const Quad * v = values + 4 * h;
        out[h] = {to_fp8(v[0], factor), to_fp8(v[1], factor), to_fp8(v[2], factor), to_fp8(v[3], factor)};
    }
}

__global__ void spread_scale_kernel(const Slab slab) {
    if (const int row = blockIdx.x * THREADS + threadIdx.x; row < slab.weights.n_row) {
        slab.at<float>(slab.layout.row_scales)[row] = slab.epilogue.scales ? *slab.epilogue.scales : 1;
    }
}

} // namespace

void dequantize_weights(const Slab & slab) {
    const Grid config =
        slab.serial_grid(ceil_div(slab.weights.n_row * (slab.weights.n_column / QUARTER), THREADS), THREADS);
    with_format<&WeightFormat::is_quantized>(
        slab.weights.type, [&](auto format) { config.run(dequantize_kernel<decltype(format)>, slab); });
}

void quantize_weights(const Slab & slab) {
    const Weights & w = slab.weights;
    const Grid by_row = slab.serial_grid(w.n_row, round_up(slab.weights.n_column / QUARTER, WARP));
    if (w.type == WeightType::F8_E4M3) {
        slab.serial_grid(ceil_div(w.n_row, THREADS), THREADS).run(spread_scale_kernel, slab);
    } else if (w.type == WeightType::F16 || w.type == WeightType::BF16) {
        by_row.run(quantize_kernel<SixteenBits>, slab);
    } else {
        with_format<&WeightFormat::is_quantized>(
            w.type, [&](auto format) { by_row.run(quantize_kernel<decltype(format)>, slab); });
    }
}

} // namespace ssd::matmul::gemm
