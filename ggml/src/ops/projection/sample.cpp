#include "ops/projection/sample.h"

namespace ssd::projection {

SampleTokens sample_tokens(Rig & rig, const Activations & like, int n_token, const SampleMatrix & weights) {
    constexpr int DISTINCT_TOKENS = 7;
    const int n_column = weights.values.n_column;
    const float size = std::exp2(std::round(std::log2(2 / (weights.magnitude * std::sqrt(float(n_column))))));
    Periodic data(lesser(n_token, DISTINCT_TOKENS), n_column), factors = data;
    data.values = rig.random(data.values.size(), -1, 1);
    factors.values = rig.random(data.values.size(), size / 2, 2 * size);

    Activations a{nullptr, n_column, n_token, n_column, like.function, nullptr, 0, 0, like.epsilon};
    Periodic values = data;
    for (size_t i = 0; i < data.values.size(); ++i) {
        float &x = data.values[i], &value = values.values[i];
        if (a.function == Activations::PLAIN) {
            value = x = std::copysign(size * std::exp2(std::round(-4 * std::abs(x))), x);
        } else if (a.function == Activations::SQUARED_RELU) {
            value = squared_relu(x *= std::sqrt(size));
        } else if (a.function == Activations::SWIGLU) {
            value = graph::silu(x *= 2) * factors.values[i];
        }
    }
    if (a.function == Activations::NORM) {
        a.norm_length = like.norm_length < like.n_column ? NORM_SEGMENT : n_column;
        a.factor = rig.place(factors.first(1));
        graph::normalise(values.values, a.norm_length, a.epsilon, factors.first(1));
    } else if (a.function == Activations::SWIGLU) {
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

const float * sample_residual(Rig & rig, std::vector<float> & exact) {
    const float size = std::sqrt(graph::dot(exact.data(), exact.data(), int(exact.size())) / float(exact.size()));
    const std::vector<float> residual = rig.random(exact.size(), -size, size);
    std::transform(exact.begin(), exact.end(), residual.begin(), exact.begin(), std::plus());
    return rig.place(residual);
}

Product sample_product(Rig & rig, const Product & like, const SampleMatrix & weights, int n_row,
                       std::vector<float> & exact) {
    constexpr float SCALE = 0.75;
    float * const out = rig.output(exact.size());
    Product p{weights.data, like.type, n_row, weights.row_bytes, out, out, nullptr, nullptr, like.codebook};
    if (like.scale) {
        p.scale = rig.place(std::vector{SCALE});
        std::transform(exact.begin(), exact.end(), exact.begin(), [](float value) { return SCALE * value; });
    }
    p.residual = like.residual ? sample_residual(rig, exact) : nullptr;
    return p;
}

} // namespace ssd::projection
