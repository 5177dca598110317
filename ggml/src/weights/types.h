// The types of weights that the products know.

#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

namespace ssd {

// The numbers are those of GGUF files, so they do not drift.
enum class WeightType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ1_S = 19,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    IQ1_M = 29,
    BF16 = 30,
    MXFP4 = 39,
    NVFP4 = 40,
    F8_E4M3 = 43
};

struct WeightFormat {
    WeightType type;
    const char * name; // as ggml has it
    int block_length, block_bytes;
    int staged_units; // of 16 bytes, that 128 weights of a row take in shared memory; 0 where no kernel stages them
    bool has_codebook = false;

    constexpr bool is_quantized() const { return block_length > 1; }
    constexpr bool is_scalar_quantized() const { return is_quantized() && !has_codebook; }
    constexpr bool is_staged() const { return staged_units > 0; }
    constexpr bool has_minima() const {
        using W = WeightType;
        return type == W::Q4_1 || type == W::Q5_1 || type == W::Q2_K || type == W::Q4_K || type == W::Q5_K;
    }
    // Of a type with no codebook: it has a scale for each 16 weights, and not 32.
    constexpr bool has_half_scales() const {
        using W = WeightType;
        return type == W::Q2_K || type == W::Q3_K || type == W::Q6_K || type == W::NVFP4;
    }
    // The int8 engine takes minima eight at a time, for 256 columns.
    constexpr bool suits_int8() const {
        return is_scalar_quantized() && (!has_minima() || (block_length == 256 && !has_half_scales()));
    }
    constexpr int64_t row_bytes(int64_t n_column) const { return n_column / block_length * block_bytes; }
};

constexpr WeightFormat WEIGHT_FORMATS[] = {
    {WeightType::F32, "f32", 1, 4, 32},
    {WeightType::F16, "f16", 1, 2, 0},
    {WeightType::BF16, "bf16", 1, 2, 16},
    {WeightType::F8_E4M3, "f8_e4m3", 1, 1, 8},
    {WeightType::Q4_0, "q4_0", 32, 18, 6},
    {WeightType::Q4_1, "q4_1", 32, 20, 6},
    {WeightType::Q5_0, "q5_0", 32, 22, 7},
    {WeightType::Q5_1, "q5_1", 32, 24, 7},
    {WeightType::Q8_0, "q8_0", 32, 34, 10},
    {WeightType::Q2_K, "q2_K", 256, 84, 6},
    {WeightType::Q3_K, "q3_K", 256, 110, 8},
    {WeightType::Q4_K, "q4_K", 256, 144, 5},
    {WeightType::Q5_K, "q5_K", 256, 176, 7},
    {WeightType::Q6_K, "q6_K", 256, 210, 10},
    {WeightType::IQ4_NL, "iq4_nl", 32, 18, 6},
    {WeightType::IQ4_XS, "iq4_xs", 256, 136, 6},
    {WeightType::MXFP4, "mxfp4", 32, 17, 6},
    {WeightType::NVFP4, "nvfp4", 64, 36, 6},
    {WeightType::IQ1_S, "iq1_s", 256, 50, 4, true},
    {WeightType::IQ1_M, "iq1_m", 256, 56, 5, true},
    {WeightType::IQ2_XXS, "iq2_xxs", 256, 66, 5, true},
    {WeightType::IQ2_XS, "iq2_xs", 256, 74, 6, true},
    {WeightType::IQ2_S, "iq2_s", 256, 82, 6, true},
    {WeightType::IQ3_XXS, "iq3_xxs", 256, 98, 7, true},
    {WeightType::IQ3_S, "iq3_s", 256, 110, 8, true},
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

inline bool is_weight_type(const std::string & name) {
    return std::any_of(std::begin(WEIGHT_FORMATS), std::end(WEIGHT_FORMATS),
                       [&](const WeightFormat & format) { return name == format.name; });
}

} // namespace ssd
