#include "ops/moe/sample.h"

#include <map>
#include <numeric>

namespace ssd::moe {
namespace {

using namespace samples;

constexpr int N_EXPERT = 3, N_USED = 2, WIDTH = 256;
constexpr int SHIFTED_ROWS = 16; // from one of a router's many experts to the next, which overlap to save memory

// One stage, with what the reference needs of them.
struct SampleStage {
    SampleStage(Rig & rig, const matmul::Problem & like, int n_expert, int n_row)
        : n_row(n_row), expert_rows(n_expert > N_EXPERT ? SHIFTED_ROWS : n_row),
          weights(sample_matrix(rig, like.weights, (n_expert - 1) * expert_rows + n_row,
                                sample_columns(WIDTH, like.weights.n_column))),
          scales(like.epilogue.scales ? rig.random(n_expert, 0.5, 1.5) : std::vector<float>()),
          biases(like.epilogue.biases ? rig.random(n_expert * n_row, -1, 1) : std::vector<float>()),
          problem{weights_of(weights, like.weights, n_row),
                  {},
                  {nullptr, nullptr, scales.empty() ? nullptr : rig.place(scales),
                   biases.empty() ? nullptr : rig.place(biases), n_row}} {
        problem.weights.expert_bytes = expert_rows * weights.row_bytes;
        problem.epilogue.glu = sample_glu(like.epilogue.glu);
    }

    Periodic product(const Periodic & rows, int expert) const {
        Periodic out = times(rows, weights.values, n_row, expert * expert_rows);
        for (size_t i = 0; i < out.values.size(); ++i) {
            out.values[i] = out.values[i] * (scales.empty() ? 1 : scales[expert]) +
                            (biases.empty() ? 0 : biases[expert * n_row + i % n_row]);
        }
        return out;
    }

    int n_row, expert_rows;
    SampleMatrix weights;
    std::vector<float> scales, biases;
    matmul::Problem problem;
};

// It adds their problems to `problems`.
std::vector<SampleStage> sample_stages(Rig & rig, const std::vector<matmul::Problem> & like, int n_expert,
                                       std::vector<matmul::Problem> & problems) {
    std::vector<SampleStage> samples;
    for (const matmul::Problem & m : like) {
        const int n_row = &m == &like.back() ? WIDTH : sample_columns(WIDTH, like.back().weights.n_column);
        problems.push_back(samples.emplace_back(rig, m, n_expert, n_row).problem);
    }
    return samples;
}

// As if the expert had every token.
Periodic result_of(const std::vector<SampleStage> & stages, const Periodic & tokens, int expert) {
    Periodic rows = stages[0].product(tokens, expert);
    if (stages.size() == 1) {
        return rows;
    }
    const Periodic up = stages[stages.size() - 2].product(tokens, expert);
    const matmul::Glu & glu = stages[0].problem.epilogue.glu;
    for (size_t i = 0; i < rows.values.size(); ++i) {
        rows.values[i] = stages.size() == 2 ? squared_relu(up.values[i]) : gated(glu, rows.values[i], up.values[i]);
    }
    return stages.back().product(rows, expert);
}

// Rows of F32 whose products with the tokens are about as large as those of `like`.
Periodic random_rows(Rig & rig, int n_row, const SampleMatrix & like) {
    Periodic rows(n_row, like.values.n_column);
    rows.values = rig.random(rows.values.size(), -2 * like.magnitude, 2 * like.magnitude);
    return rows;
}

struct Chosen {
    std::vector<int32_t> ids;
    std::vector<float> weights;
};

Chosen give_routing(Rig & rig, SampleBlock & block, int n_token, bool is_summed) {
    Chosen chosen{std::vector<int32_t>(n_token * N_USED), rig.random(n_token * N_USED, 0.25, 1)};
    for (int i = 0; i < n_token * N_USED; ++i) {
        chosen.ids[i] = (i / N_USED + 1 + i % N_USED) % N_EXPERT;
    }
    block.routing = {
        rig.place(chosen.ids), N_USED, n_token, N_USED, N_EXPERT, is_summed ? rig.place(chosen.weights) : nullptr};
    return chosen;
}

Chosen give_router(Rig & rig, SampleBlock & block, const SampleRouter & like, const Periodic & tokens,
                   const SampleMatrix & up) {
    const int n_expert = like.routing.n_expert, n_used = lesser(N_USED, n_expert), n_token = block.tokens.n_token;
    matmul::Choice choice = like.routing.choice;
    const Periodic weights = random_rows(rig, n_expert, up), logits = times(tokens, weights, n_expert);
    const std::vector<float> biases = rig.random(n_expert, -1, 1), choice_biases = rig.random(n_expert, 0, 0.1f);
    choice.choice_bias = choice.choice_bias ? rig.place(choice_biases) : nullptr;
    block.routing = {nullptr, 0, n_token, n_used, n_expert, nullptr, nullptr, choice};
    block.logits = {matmul::f32_weights(rig.place(weights.values), n_expert, weights.n_column),
                    {},
                    {nullptr, nullptr, nullptr, like.logits->epilogue.biases ? rig.place(biases) : nullptr}};
    Chosen chosen;
    for (int token = 0; token < n_token; ++token) {
        std::vector<float> scores(logits[token], logits[token] + n_expert), best;
        for (int e = 0; block.logits->epilogue.biases && e < n_expert; ++e) {
            scores[e] += biases[e];
        }
        apply_gating(choice, scores);
        const auto key = [&](int e) { return scores[e] + (choice.choice_bias ? choice_biases[e] : 0); };
        std::vector<int32_t> order(n_expert);
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return key(a) > key(b); });
        for (int rank = 0; rank < n_used; ++rank) {
            best.push_back(scores[chosen.ids.emplace_back(order[rank])]);
        }
        weigh(choice, best);
        chosen.weights.insert(chosen.weights.end(), best.begin(), best.end());
    }
    return chosen;
}

void add_shared(Rig & rig, SampleBlock & block, const SharedExpert & like, const Periodic & tokens,
                const SampleMatrix & up) {
    const Periodic result = result_of(sample_stages(rig, like.stages, 1, block.shared.stages), tokens, 0);
    const Periodic gate = random_rows(rig, 1, up), logits = times(tokens, gate, 1);
    block.shared.token_gate = like.token_gate ? rig.place(gate.values) : nullptr;
    for (size_t i = 0; i < block.exact.size(); ++i) {
        block.exact[i] += result[i / WIDTH][i % WIDTH] / (like.token_gate ? 1 + std::exp(-*logits[i / WIDTH]) : 1);
    }
}

void softmax(std::vector<float> & values) {
    const float top = *std::max_element(values.begin(), values.end());
    std::transform(values.begin(), values.end(), values.begin(), [&](float x) { return std::exp(x - top); });
    const float total = std::accumulate(values.begin(), values.end(), 0.0f);
    std::transform(values.begin(), values.end(), values.begin(), [&](float x) { return x / total; });
}

} // namespace

void apply_gating(const matmul::Choice & c, std::vector<float> & logits) {
    if (c.gating == matmul::Gating::SIGMOID) {
        std::transform(logits.begin(), logits.end(), logits.begin(), [](float x) { return 1 / (1 + std::exp(-x)); });
    } else if (c.gating == matmul::Gating::SOFTMAX) {
        softmax(logits);
    }
}

void weigh(const matmul::Choice & c, std::vector<float> & chosen) {
    if (c.has_softmax_of_chosen) {
        softmax(chosen);
    }
    const float sum = greater(std::accumulate(chosen.begin(), chosen.end(), c.sum_offset), c.least_sum);
    std::transform(chosen.begin(), chosen.end(), chosen.begin(),
                   [&](float x) { return c.scale * x / (c.divides ? sum : 1); });
}

int SampleRouter::form() const {
    const matmul::Choice & c = routing.choice;
    return !logits ? 0
                   : routing.n_expert << 8 | int(c.gating) << 6 |
                         graph::bits_of(input.prologue == Prologue::NORM, logits->epilogue.biases, c.choice_bias,
                                        c.has_softmax_of_chosen, c.divides);
}

SampleBlock::SampleBlock(Rig & rig, const std::vector<matmul::Problem> & like, const SharedExpert & shared_like,
                         int n_token, bool is_summed, const SampleRouter & router) {
    const auto samples = sample_stages(rig, like, router.logits ? router.routing.n_expert : N_EXPERT, stages);
    const SampleMatrix & up = samples[0].weights;
    const SampleTokens rows = sample_tokens(rig, router.input, n_token, up);
    tokens = rows.activations;
    const Chosen chosen =
        router.logits ? give_router(rig, *this, router, rows.values, up) : give_routing(rig, *this, n_token, is_summed);

    std::map<int, Periodic> results;
    exact.resize((is_summed ? n_token : chosen.ids.size()) * WIDTH);
    for (int i = 0; i < int(chosen.ids.size()); ++i) {
        const int token = i / routing.n_used, id = chosen.ids[i];
        if (!results.count(id)) {
            results.emplace(id, result_of(samples, rows.values, id));
        }
        const float * const row = results.at(id)[token];
        for (int column = 0; column < WIDTH; ++column) {
            exact[(is_summed ? token : i) * WIDTH + column] += row[column] * (is_summed ? chosen.weights[i] : 1);
        }
    }
    if (shared_like) {
        add_shared(rig, *this, shared_like, rows.values, up);
    }
    stages.back().epilogue.out = rig.output(exact.size());
    add_sample_sums(rig, like.back().epilogue, stages.back().epilogue, exact);
}

} // namespace ssd::moe
