// The convolution of a short step, in F32, with a thread for each channel: silu(bias + the taps' sum).

#pragma once

#include "arch/activations.cuh"
#include "arch/ptx/copy.cuh"
#include "recurrent/convolution.h"

namespace ssd::cuda {

SSD_DEVICE float convolve(const Quad & w, float bias, const float * v) {
    return silu(fmaf(w[3], v[3], fmaf(w[2], v[2], fmaf(w[1], v[1], w[0] * v[0]))) + bias);
}

// One channel of one token, after its history.
struct Window {
    SSD_DEVICE Window(const Convolution & conv, const float * history, int channel, bool has_bias = true)
        : channel(channel), bias(has_bias ? conv.bias[channel] : 0),
          weights(Quad::at(conv.weights + channel * CONV_WIDTH)) {
        SSD_UNROLL
        for (int i = 0; i < CONV_HISTORY; ++i) {
            values.v[i] = history ? history[channel * CONV_HISTORY + i] : 0;
        }
    }

    SSD_DEVICE void take(const float * row) { values.v[CONV_HISTORY] = row[channel]; }
    SSD_DEVICE void wind_back() { values = {{0, values[0], values[1], values[2]}}; } // before any slide()
    SSD_DEVICE void slide(float next) { values = {{values[1], values[2], values[3], next}}; }
    SSD_DEVICE float convolved() const { return convolve(weights, bias, values.v); }

    int channel;
    float bias;
    Quad weights, values;
};

SSD_DEVICE void store_history(float * history, int channel, const Quad & window) {
    SSD_UNROLL
    for (int i = 0; i < CONV_HISTORY; ++i) {
        history[channel * CONV_HISTORY + i] = window[1 + i];
    }
}

// One channel of one sequence, before the convolution. Its history has the tokens -3 to -1.
struct Column {
    SSD_DEVICE Column(const Convolution & conv, const float * rows, int64_t stride, int n_token, const float * history,
                      int channel)
        : conv(conv), stride(stride), n_token(n_token), channel(channel), rows(rows + channel),
          history(history ? history + (channel + 1) * CONV_HISTORY : nullptr) {}

    SSD_DEVICE float operator[](int token) const {
        const float * const from = token >= 0 ? rows + token * stride : history + token;
        return token >= 0 || history ? *from : 0;
    }

    // Has the L2 cache fetch what does not depend on the launch before.
    SSD_DEVICE void prefetch() const {
        ptx::prefetch(conv.weights + channel * CONV_WIDTH);
        ptx::prefetch(conv.bias + channel);
        if (history) {
            ptx::prefetch(history - 1);
        }
    }

    SSD_DEVICE void store_histories(float * windows, int n_window, int history_size) const {
#pragma unroll 1
        for (int window = 0; window < n_window; ++window) {
            const int end = n_token - (n_window - 1 - window);
            const float a = (*this)[end - 3], b = (*this)[end - 2], c = (*this)[end - 1];
            float * const to = windows + int64_t(window) * history_size + channel * CONV_HISTORY;
            to[0] = a, to[1] = b, to[2] = c;
        }
    }

    const Convolution & conv;
    int64_t stride; // of a token
    int n_token, channel;
    const float *rows, *history;
};

// COUNT tokens of a column, and their weights. Loading has no branch, so that it all waits for memory at once.
template <int COUNT> struct Run {
    SSD_DEVICE Run(const Column & column, int first)
        : weights(Quad::at(column.conv.weights + column.channel * CONV_WIDTH)), bias(column.conv.bias[column.channel]) {
        const int stride = int(column.stride), n_left = column.n_token - first;
        const float * const from = column.rows + int64_t(first) * stride;
        SSD_UNROLL
        for (int t = -CONV_HISTORY; t < COUNT; ++t) {
            values[CONV_HISTORY + t] = t >= n_left ? 0 : t < 0 ? column[first + t] : from[int64_t(t) * stride];
        }
    }

    SSD_DEVICE void convolve_to(float * to, int pitch) const {
        SSD_UNROLL
        for (int t = 0; t < COUNT; ++t) {
            to[t * pitch] = convolve(weights, bias, values + t);
        }
    }

    Quad weights;
    float bias, values[CONV_HISTORY + COUNT];
};

} // namespace ssd::cuda
