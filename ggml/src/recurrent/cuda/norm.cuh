// out = in / sqrt(mean(in^2) + epsilon) * weights, for one row, which a block holds in registers. With no weights it is
// a copy.

#pragma once

#include "arch/reductions.cuh"
#include "recurrent/finish.h"

namespace ssd::cuda {

constexpr int QUADS_PER_THREAD = 8;
constexpr int MAX_NORM_THREADS = MAX_NORM_LENGTH / 4 / QUADS_PER_THREAD;

inline int norm_threads(int length) { return lesser(round_up(ceil_div(length, 4 * 5), WARP), MAX_NORM_THREADS); }

SSD_DEVICE void finish_row(const float * in, const float * weights, float epsilon, int length, float * out) {
    const auto column = [](int i) { return int(i * blockDim.x + threadIdx.x) * 4; };
    Quad values[QUADS_PER_THREAD];
    SSD_UNROLL
    for (int i = 0; i < QUADS_PER_THREAD; ++i) {
        values[i] = column(i) < length ? Quad::at(in + column(i)) : Quad{};
    }
    float scale = 1;
    if (weights) {
        float squares = 0;
        SSD_UNROLL
        for (int i = 0; i < 4 * QUADS_PER_THREAD; ++i) {
            squares = fmaf(values[i / 4][i % 4], values[i / 4][i % 4], squares);
        }
        scale = rsqrtf(over_block<warp_sum>(squares) / float(length) + epsilon);
    }
    SSD_UNROLL
    for (int i = 0; i < QUADS_PER_THREAD; ++i) {
        if (column(i) < length) {
            const Quad weight = weights ? Quad::at(weights + column(i)) : Quad{{1, 1, 1, 1}};
            SSD_UNROLL
            for (int j = 0; j < 4; ++j) {
                values[i].v[j] = values[i][j] * scale * weight[j];
            }
            values[i].store(out + column(i));
        }
    }
}

} // namespace ssd::cuda
