// What is done to activations before they are multiplied, for every main loop.
//
// A prologue is a function of one value and its factor. A norm's divisor is not part of it, as it needs the whole row:
// each kernel adds up the squares as its threads hold them, and multiplies by inverse_rms() where that is cheapest.

#pragma once

#include "arch/activations.cuh"
#include "arch/ptx/copy.cuh"
#include "matmul/cuda/job.h"

namespace ssd::matmul {

// A GLU is the product of these two. NaN passes through both.
SSD_DEVICE float of_gate(const Glu & glu, float gate) {
    const float g = gate > glu.limit ? glu.limit : gate;
    return g * sigmoid(g * fmaf(glu.cubic * g, g, glu.slope));
}

SSD_DEVICE float of_up(const Glu & glu, float up) {
    return (fabsf(up) > glu.limit ? copysignf(glu.limit, up) : up) + glu.offset;
}

template <Prologue PROLOGUE> struct Function {
    static constexpr bool IS_NORM = PROLOGUE == Prologue::NORM;
    static constexpr bool HAS_FACTOR = IS_NORM || PROLOGUE >= Prologue::SWIGLU;

    SSD_DEVICE Quad operator()(const Quad & x, const Quad & factors) const {
        return make_quad([&](int j) {
            return IS_NORM                              ? x[j] * factors[j]
                   : PROLOGUE == Prologue::SWIGLU       ? silu(x[j]) * factors[j]
                   : PROLOGUE == Prologue::GLU          ? of_gate(glu, x[j]) * of_up(glu, factors[j])
                   : PROLOGUE == Prologue::SQUARED_RELU ? squared_relu(x[j])
                                                        : x[j];
        });
    }

    const Glu & glu;
};

// Calls use(function), so that each prologue has code of its own.
template <class Use> SSD_DEVICE void with_prologue(const Activations & a, Use use) {
    a.prologue == Prologue::NORM           ? use(Function<Prologue::NORM>{a.glu})
    : a.prologue == Prologue::SWIGLU       ? use(Function<Prologue::SWIGLU>{a.glu})
    : a.prologue == Prologue::SQUARED_RELU ? use(Function<Prologue::SQUARED_RELU>{a.glu})
    : a.prologue == Prologue::GLU          ? use(Function<Prologue::GLU>{a.glu})
                                           : use(Function<Prologue::NONE>{a.glu});
}

SSD_DEVICE float gate_of_token(const Activations & a, int token) {
    return a.token_gates ? sigmoid(a.token_gates[token * a.token_gate_stride]) : 1;
}

// For the first thread of a launch in generation, before it awaits the launch before.
SSD_DEVICE void prefetch_norm(const Activations & a) {
    if (a.prologue == Prologue::NORM && blockIdx.x == 0 && threadIdx.x == 0) {
        ptx::prefetch_bulk(a.factor, 4 * a.n_column);
    }
}

} // namespace ssd::matmul
