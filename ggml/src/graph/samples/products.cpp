#include "graph/samples/products.h"

namespace ssd::samples {
namespace {

// Adds `count` random values to `exact`, over and over, and gives them on the device.
const float * sample_addend(Rig & rig, std::vector<float> & exact, size_t count) {
    const float size = std::sqrt(graph::dot(exact.data(), exact.data(), int(exact.size())) / float(exact.size()));
    const std::vector<float> addend = rig.random(count, -size, size);
    for (size_t i = 0; i < exact.size(); ++i) {
        exact[i] += addend[i % count];
    }
    return rig.place(addend);
}

void multiply_by(std::vector<float> & exact, float factor) {
    std::transform(exact.begin(), exact.end(), exact.begin(), [&](float value) { return factor * value; });
}

} // namespace

SampleTokens sample_tokens(Rig & rig, const Activations & like, int n_token, const SampleMatrix & weights) {
    constexpr int DISTINCT_TOKENS = 7, SCALED_RUN = 32; // values that share a scale in int8
    const int n_column = weights.values.n_column;
    const float size = std::exp2(std::round(std::log2(2 / (weights.magnitude * std::sqrt(float(n_column))))));
    Periodic data(lesser(n_token, DISTINCT_TOKENS), n_column), factors = data;
    data.values = rig.random(data.values.size(), -1, 1);
    factors.values = rig.random(data.values.size(), size / 2, 2 * size);

    Activations a{nullptr, n_column, n_token, n_column, like.prologue, nullptr, 0, 0, like.epsilon};
    a.glu = sample_glu(like.glu);
    Periodic values = data;
    for (size_t i = 0; i < data.values.size(); ++i) {
        float &x = data.values[i], &value = values.values[i];
        if (a.prologue == Prologue::NONE) {
            value = x = std::copysign(i / SCALED_RUN % 3 ? size / 2 : size / 4, x);
        } else if (a.prologue == Prologue::SQUARED_RELU) {
            value = squared_relu(x *= std::sqrt(size));
        } else if (a.is_gated()) {
            value = gated(a.glu, x *= 2, factors.values[i]);
        }
    }
    if (a.prologue == Prologue::NORM) {
        a.norm_length = like.norm_length < like.n_column ? matmul::NORM_SEGMENT : n_column;
        a.factor = rig.place(factors.first(1));
        graph::normalise(values.values, a.norm_length, a.epsilon, factors.first(1));
    } else if (a.is_gated()) {
        a.factor = rig.place(factors.first(n_token));
        a.factor_stride = n_column;
    }
    a.data = rig.place(data.first(n_token));
    return {a, std::move(values)};
}

Periodic times(const Periodic & tokens, const Periodic & weights, int n_row, int first_row) {
    Periodic products(tokens.period, n_row);
    for (int token = 0; token < tokens.period; ++token) {
        float * const out = products[token];
        for (int row = 0; row < n_row; ++row) {
            out[row] = row < weights.period ? graph::dot(tokens[token], weights[first_row + row], tokens.n_column)
                                            : out[row - weights.period];
        }
    }
    return products;
}

matmul::Weights weights_of(const SampleMatrix & w, const matmul::Weights & like, int n_row) {
    return {w.data, like.type, n_row, w.values.n_column, w.row_bytes, n_row * w.row_bytes, like.codebook};
}

matmul::Problem sample_product(Rig & rig, const matmul::Problem & like, const SampleMatrix & weights, int n_row,
                               const Activations & activations, std::vector<float> & exact) {
    constexpr float SCALE = 0.75;
    float * const out = rig.output(exact.size());
    matmul::Epilogue e{out, out};
    if (like.epilogue.scales) {
        e.scales = rig.place(std::vector{SCALE});
        multiply_by(exact, SCALE);
    }
    e.biases = like.epilogue.biases ? sample_addend(rig, exact, n_row) : nullptr;
    add_sample_sums(rig, like.epilogue, e, exact);
    return {weights_of(weights, like.weights, n_row), activations, e};
}

void add_sample_sums(Rig & rig, const matmul::Epilogue & like, matmul::Epilogue & e, std::vector<float> & exact) {
    e.residual = like.residual ? sample_addend(rig, exact, exact.size()) : nullptr;
    multiply_by(exact, e.factor = like.factor);
    e.second_residual = like.second_residual ? sample_addend(rig, exact, exact.size()) : nullptr;
}

int form_of(const std::vector<matmul::Problem> & problems) {
    constexpr unsigned PRIME = 16777619;
    unsigned hash = 0;
    for (const matmul::Problem & p : problems) {
        const matmul::Epilogue & e = p.epilogue;
        const int flags =
            graph::bits_of(e.scales, e.biases, e.residual, e.factor != 1, e.second_residual, e.glu.is_swiglu());
        hash = hash * PRIME + (int(p.weights.type) << 8 | flags) + 1;
    }
    return int(hash >> 1);
}

} // namespace ssd::samples
