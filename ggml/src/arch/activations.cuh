// Activations, and an RMS norm's factor.

#pragma once

#include "arch/ptx/math.cuh"
#include "arch/tiles.cuh"

namespace ssd::cuda {

SSD_DEVICE float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(x * -float(M_LOG2E))); }
SSD_DEVICE float silu(float x) { return x * sigmoid(x); }
SSD_DEVICE float exact_softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
SSD_DEVICE float squared_relu(float x) { return x > 0 ? x * x : 0; }

SSD_DEVICE float add_squares(float sum, const Quad & v) {
    return fmaf(v[3], v[3], fmaf(v[2], v[2], fmaf(v[1], v[1], fmaf(v[0], v[0], sum))));
}

SSD_DEVICE float inverse_rms(float squares, int length, float epsilon) {
    return rsqrtf(squares / float(length) + epsilon);
}

SSD_DEVICE Quad normed(const Quad & x, float inverse_rms, const Quad & weights) {
    return make_quad([&](int j) { return x[j] * inverse_rms * weights[j]; });
}

} // namespace ssd::cuda
