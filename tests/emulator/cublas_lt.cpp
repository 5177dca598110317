// A plain stand-in for cuBLASLt's product.

#include "runtime/cuda/cublas_lt.h"

#include "small_floats.h"

namespace ssd::cuda {
namespace {

using namespace emulator;

std::vector<float> widened(const void * operand, int64_t n_value, cudaDataType type) {
    expect(uintptr_t(operand) % 16 == 0, "an operand of cuBLASLt is unaligned");
    std::vector<float> values(n_value);
    for (int64_t i = 0; i < n_value; ++i) {
        values[i] = type == CUDA_R_8F_E4M3 ? E4M3::decode(static_cast<const uint8_t *>(operand)[i])
                    : type == CUDA_R_16F   ? F16::decode(static_cast<const uint16_t *>(operand)[i])
                                           : BF16::decode(static_cast<const uint16_t *>(operand)[i]);
    }
    return values;
}

void multiply(const LtProduct & p) {
    const std::vector<float> weights = widened(p.weights, int64_t(p.n_row) * p.n_column, p.type);
    const std::vector<float> tokens = widened(p.activations, int64_t(p.n_token) * p.n_column, p.type);
    for (int64_t token = 0; token < p.n_token; ++token) {
        for (int64_t row = 0; row < p.n_row; ++row) {
            double sum = 0;
            for (int column = 0; column < p.n_column; ++column) {
                sum += double(weights[row * p.n_column + column]) * tokens[token * p.n_column + column];
            }
            sum *= p.type == CUDA_R_8F_E4M3 ? double(p.row_scales[row]) * p.token_scales[token] : 1;
            const int64_t at = token * p.out_stride + row;
            p.out[at] = float(sum * error_of_scale() + (p.residual ? p.residual[at] : 0));
        }
    }
}

} // namespace

bool LtProduct::is_supported(int64_t) const { return true; }

void LtProduct::run(void *, int64_t, cudaStream_t) const {
    queue([product = *this] { multiply(product); });
}

} // namespace ssd::cuda
