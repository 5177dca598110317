#include "graph/samples/products.h"

namespace ssd::samples {
namespace {

// Adds random values to `exact`, and gives them on the device.
const float * sample_residual(Rig & rig, std::vector<float> & exact) {
    const float size = std::sqrt(graph::dot(exact.data(), exact.data(), int(exact.size())) / float(exact.size()));
    const std::vector<float> residual = rig.random(exact.size(), -size, size);
    std::transform(exact.begin(), exact.end(), residual.begin(), exact.begin(), std::plus());
    return rig.place(residual);
}

} // namespace

SampleTokens sample_tokens(Rig & rig, const Activations & like, int n_token, const SampleMatrix & weights) {
    constexpr int DISTINCT_TOKENS = 7;
    const int n_column = weights.values.n_column;
    const float size = std::exp2(std::round(std::log2(2 / (weights.magnitude * std::sqrt(float(n_column))))));
    Periodic data(lesser(n_token, DISTINCT_TOKENS), n_column), factors = data;
    data.values = rig.random(data.values.size(), -1, 1);
    factors.values = rig.random(data.values.size(), size / 2, 2 * size);

    Activations a{nullptr, n_column, n_token, n_column, like.prologue, nullptr, 0, 0, like.epsilon};
    Periodic values = data;
    for (size_t i = 0; i < data.values.size(); ++i) {
        float &x = data.values[i], &value = values.values[i];
        if (a.prologue == Prologue::NONE) {
            value = x = std::copysign(size * std::exp2(std::round(-4 * std::abs(x))), x);
        } else if (a.prologue == Prologue::SQUARED_RELU) {
            value = squared_relu(x *= std::sqrt(size));
        } else if (a.prologue == Prologue::SWIGLU) {
            value = graph::silu(x *= 2) * factors.values[i];
        }
    }
    if (a.prologue == Prologue::NORM) {
        a.norm_length = like.norm_length < like.n_column ? matmul::NORM_SEGMENT : n_column;
        a.factor = rig.place(factors.first(1));
        graph::normalise(values.values, a.norm_length, a.epsilon, factors.first(1));
    } else if (a.prologue == Prologue::SWIGLU) {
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
    const auto multiply_by = [&](float factor) {
        std::transform(exact.begin(), exact.end(), exact.begin(), [&](float value) { return factor * value; });
    };
    float * const out = rig.output(exact.size());
    matmul::Epilogue e{out, out};
    if (like.epilogue.scales) {
        e.scales = rig.place(std::vector{SCALE});
        multiply_by(SCALE);
    }
    e.residual = like.epilogue.residual ? sample_residual(rig, exact) : nullptr;
    multiply_by(e.factor = like.epilogue.factor);
    e.second_residual = like.epilogue.second_residual ? sample_residual(rig, exact) : nullptr;
    return {weights_of(weights, like.weights, n_row), activations, e};
}

} // namespace ssd::samples
