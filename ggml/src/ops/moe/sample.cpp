#include "ops/moe/sample.h"

namespace ssd::moe {
namespace {

using namespace samples;

constexpr int N_EXPERT = 3, N_USED = 2, WIDTH = 256;

// One stage, with what the reference needs of them.
struct SampleStage {
    SampleStage(Rig & rig, const matmul::Problem & like, int n_row)
        : n_row(n_row),
          weights(sample_matrix(rig, like.weights, N_EXPERT * n_row, sample_columns(WIDTH, like.weights.n_column))),
          scales(like.epilogue.scales ? rig.random(N_EXPERT, 0.5, 1.5) : std::vector<float>()),
          biases(like.epilogue.biases ? rig.random(N_EXPERT * n_row, -1, 1) : std::vector<float>()),
          problem{weights_of(weights, like.weights, n_row),
                  {},
                  {nullptr, nullptr, scales.empty() ? nullptr : rig.place(scales),
                   biases.empty() ? nullptr : rig.place(biases), n_row}} {}

    Periodic product(const Periodic & rows, int expert) const {
        Periodic out = times(rows, weights.values, n_row, expert * n_row);
        for (size_t i = 0; i < out.values.size(); ++i) {
            out.values[i] = out.values[i] * (scales.empty() ? 1 : scales[expert]) +
                            (biases.empty() ? 0 : biases[expert * n_row + i % n_row]);
        }
        return out;
    }

    int n_row;
    SampleMatrix weights;
    std::vector<float> scales, biases;
    matmul::Problem problem;
};

// As if the expert had every token.
Periodic result_of(const std::vector<SampleStage> & stages, const Periodic & tokens, int expert) {
    Periodic rows = stages[0].product(tokens, expert);
    if (stages.size() == 1) {
        return rows;
    }
    const Periodic up = stages[stages.size() - 2].product(tokens, expert);
    for (size_t i = 0; i < rows.values.size(); ++i) {
        rows.values[i] = stages.size() == 2 ? squared_relu(up.values[i]) : graph::silu(rows.values[i]) * up.values[i];
    }
    return stages.back().product(rows, expert);
}

} // namespace

SampleBlock::SampleBlock(Rig & rig, const std::vector<matmul::Problem> & like, int n_token, bool is_summed) {
    std::vector<SampleStage> samples;
    for (const matmul::Problem & m : like) {
        const int n_row = &m == &like.back() ? WIDTH : sample_columns(WIDTH, like.back().weights.n_column);
        stages.push_back(samples.emplace_back(rig, m, n_row).problem);
    }
    const SampleTokens rows = sample_tokens(rig, {}, n_token, samples[0].weights);
    tokens = rows.activations;

    std::vector<Periodic> results;
    for (int expert = 0; expert < N_EXPERT; ++expert) {
        results.push_back(result_of(samples, rows.values, expert));
    }
    std::vector<int32_t> ids(n_token * N_USED);
    const std::vector<float> weights = rig.random(ids.size(), 0.25, 1);
    exact.resize((is_summed ? n_token : ids.size()) * WIDTH);
    for (int i = 0; i < int(ids.size()); ++i) {
        const int token = i / N_USED;
        ids[i] = (token + 1 + i % N_USED) % N_EXPERT;
        for (int column = 0; column < WIDTH; ++column) {
            exact[(is_summed ? token : i) * WIDTH + column] +=
                results[ids[i]][token][column] * (is_summed ? weights[i] : 1);
        }
    }
    routing = {rig.place(ids), N_USED, n_token, N_USED, N_EXPERT, is_summed ? rig.place(weights) : nullptr};
}

} // namespace ssd::moe
