#include "ops/linear/projection/crossovers.h"

namespace ssd::projection {
namespace {

// By `ggml-ssd tune` on an H100, quantized products gain 38% or more from 128 tokens on. The host's 16-bit and FP8
// products are cuBLAS's, like ours. Those gain by the neighbours that are folded in, so their figures are
// llama-bench's.
constexpr int QUANTIZED_TOKENS = 128, FP8_TOKENS = 256, F16_TOKENS = 512, BF16_TOKENS = 2048;
constexpr int64_t LEAST_WEIGHTS = 1 << 21;        // a smaller matrix leaves most SMs idle
constexpr int64_t LEAST_PRODUCTS = 4'000'000'000; // ours take 25 microseconds at the least, and a cut in the graph
constexpr int64_t LEAST_COLUMNS = 512;            // the host takes about as long for shorter rows

int built_in_tokens(const WeightFormat & f) {
    return f.is_quantized()             ? QUANTIZED_TOKENS
           : f.type == WeightType::F16  ? F16_TOKENS
           : f.type == WeightType::BF16 ? BF16_TOKENS
                                        : FP8_TOKENS;
}

} // namespace

const char * why_no_gain(const WeightFormat & f, bool fp8, int64_t n_token, const Finding * tuned) {
    const int64_t least = fp8 ? FP8_TOKENS : tuned ? tuned->least() : built_in_tokens(f);
    if (least == 0) {
        return "the host is faster for this type of weights on this card";
    }
    if (n_token < least) {
        return "the host is faster for so few tokens";
    }
    return !fp8 && tuned && !tuned->covers(n_token) ? "the host is faster for this number of tokens" : nullptr;
}

const char * why_too_small(int64_t n_row, int64_t n_column, int64_t n_token) {
    const int64_t n_weight = n_row * std::max(n_column, LEAST_COLUMNS);
    return n_weight < LEAST_WEIGHTS || n_weight * n_token < LEAST_PRODUCTS ? "the host is faster for so small a product"
                                                                           : nullptr;
}

} // namespace ssd::projection
