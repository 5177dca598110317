// A product of a weight matrix and F32 activations, with the neighbouring nodes that the kernels can fold in.

#pragma once

#include "common/arithmetic.h"

namespace ssd {

// The numbers are those of GGUF files, so they do not drift.
enum class WeightType {
    F16 = 1,
    Q4_0 = 2,
    Q5_0 = 6,
    Q8_0 = 8,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    BF16 = 30,
    F8_E4M3 = 43
};

struct WeightFormat {
    WeightType type;
    const char * name; // as ggml has it
    int block_length, block_bytes;

    constexpr bool is_quantized() const { return block_length > 1; }
};

constexpr WeightFormat WEIGHT_FORMATS[] = {
    {WeightType::F16, "f16", 1, 2},           {WeightType::BF16, "bf16", 1, 2},
    {WeightType::F8_E4M3, "f8_e4m3", 1, 1},   {WeightType::Q4_0, "q4_0", 32, 18},
    {WeightType::Q5_0, "q5_0", 32, 22},       {WeightType::Q8_0, "q8_0", 32, 34},
    {WeightType::Q4_K, "q4_K", 256, 144},     {WeightType::Q5_K, "q5_K", 256, 176},
    {WeightType::Q6_K, "q6_K", 256, 210},     {WeightType::IQ4_NL, "iq4_nl", 32, 18},
    {WeightType::IQ4_XS, "iq4_xs", 256, 136},
};

// NULL for a type that the kernels do not know.
constexpr const WeightFormat * weight_format(int type) {
    for (const WeightFormat & format : WEIGHT_FORMATS) {
        if (int(format.type) == type) {
            return &format;
        }
    }
    return nullptr;
}

constexpr int MAX_COLUMNS = 32768; // a token's activations must fit one block's registers
constexpr int NORM_SEGMENT = 128;  // a grouped norm's length is a multiple of this

// Here and below, pointers and the rows that they point at are aligned to 16 bytes, and strides count floats.
struct Activations {
    enum Function { PLAIN, NORM, SQUARED_RELU, SWIGLU };

    const float * data; // [n_token][n_column]
    int64_t stride;
    int n_token, n_column;

    Function function;    // of `data`, which is what gets multiplied
    const float * factor; // NORM: [n_column] weights. SWIGLU: [n_token][n_column], which multiplies silu(data)
    int64_t factor_stride;
    int norm_length; // n_column, or a part of it
    float epsilon;
};

// out = scale (activations weights^T) + residual
struct Product {
    const char * weights; // [n_row][n_column], with no gaps; only the first row need be aligned
    WeightType type;
    int n_row;
    int64_t row_bytes;

    float * raw;            // [n_token][n_row], free to hold the product before the residual
    float * out;            // the same memory, or apart from it
    const float * scale;    // one value, for F8_E4M3 weights; or NULL
    const float * residual; // NULL, `out` itself, or apart from `out`; always apart from `raw`
};

} // namespace ssd
