#include "ops/mamba2/scan/cpu/rows.h"

#include "ops/mamba2/scan/cpu/activations.h"

#include <cmath>
#include <cstring>

namespace ssd::cpu {
namespace {

float from_half(uint16_t h) {
    const int exponent = h >> 10 & 31;
    const int mantissa = h & 1023;
    const float magnitude = exponent == 31  ? (mantissa ? NAN : INFINITY)
                            : exponent == 0 ? float(mantissa) * 0x1p-24f
                                            : bit_cast<float>(uint32_t((exponent + 112) << 23 | mantissa << 13));
    return h >> 15 ? -magnitude : magnitude;
}

// Drops the low `n` bits, rounding to nearest even.
uint32_t round_off(uint32_t bits, int n) { return (bits + (1u << (n - 1)) - 1 + (bits >> n & 1)) >> n; }

uint16_t to_half(float value) {
    const float magnitude = std::fabs(value);
    const uint32_t bits = std::isnan(value)       ? 0x7e00
                          : magnitude >= 65520.0f ? 0x7c00
                          : magnitude < 0x1p-14f  ? uint32_t(std::lrint(magnitude * 0x1p24f))
                                                  : round_off(bit_cast<uint32_t>(magnitude) - (112u << 23), 13);
    return uint16_t(bits | (std::signbit(value) ? 0x8000 : 0));
}

float from_bfloat(uint16_t b) { return bit_cast<float>(uint32_t(b) << 16); }
uint16_t to_bfloat(float value) {
    return std::isnan(value) ? 0x7fc0 : uint16_t(round_off(bit_cast<uint32_t>(value), 16));
}

SSD_VECTORISED void convolve_row(const ggml_ssd_rows & rows, const Convolution & conv, const Sequence & seq, int token,
                                 int column, int n_column, float * __restrict out) {
    const float * weights = conv.weights + int64_t(column) * CONV_WIDTH;
    const float * last = static_cast<const float *>(rows.data) + seq.offset(rows, token) + column;
    const int64_t step = rows.stride_token;
    if (token >= CONV_HISTORY) {
        for (int i = 0; i < n_column; ++i) {
            const float * w = weights + i * CONV_WIDTH;
            out[i] = silu(conv.bias[column + i] + w[0] * last[i - 3 * step] + w[1] * last[i - 2 * step] +
                          w[2] * last[i - step] + w[3] * last[i]);
        }
        return;
    }
    for (int i = 0; i < n_column; ++i) {
        float sum = conv.bias[column + i];
        for (int back = CONV_HISTORY; back >= 0; --back) {
            const float value =
                back > token ? conv.before_start(seq.index, token - back, column + i) : last[i - back * step];
            sum += weights[i * CONV_WIDTH + CONV_HISTORY - back] * value;
        }
        out[i] = silu(sum);
    }
}

} // namespace

void read_rows(const ggml_ssd_rows & rows, const Convolution & conv, const Sequence & seq, const Chunk & chunk,
               int column, int n_column, float * out, int out_pitch) {
    for (int token = chunk.start; token < chunk.start + chunk.n_token; ++token, out += out_pitch) {
        const int64_t offset = seq.offset(rows, token) + column;
        if (conv.weights) {
            convolve_row(rows, conv, seq, token, column, n_column, out);
        } else if (rows.type == GGML_SSD_F32) {
            std::memcpy(out, static_cast<const float *>(rows.data) + offset, n_column * sizeof(float));
        } else {
            const uint16_t * in = static_cast<const uint16_t *>(rows.data) + offset;
            for (int i = 0; i < n_column; ++i) {
                out[i] = rows.type == GGML_SSD_F16 ? from_half(in[i]) : from_bfloat(in[i]);
            }
        }
    }
}

void write_rows(const ggml_ssd_rows & rows, const Sequence & seq, const Chunk & chunk, int column, int n_column,
                const float * in, int in_pitch) {
    for (int token = chunk.start; token < chunk.start + chunk.n_token; ++token, in += in_pitch) {
        const int64_t offset = seq.offset(rows, token) + column;
        if (rows.type == GGML_SSD_F32) {
            std::memcpy(static_cast<float *>(rows.data) + offset, in, n_column * sizeof(float));
        } else {
            uint16_t * out = static_cast<uint16_t *>(rows.data) + offset;
            for (int i = 0; i < n_column; ++i) {
                out[i] = rows.type == GGML_SSD_F16 ? to_half(in[i]) : to_bfloat(in[i]);
            }
        }
    }
}

} // namespace ssd::cpu
