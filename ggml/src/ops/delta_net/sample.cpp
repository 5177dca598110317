#include "ops/delta_net/sample.h"

#include <numeric>

namespace ssd::delta_net {
namespace {

using namespace graph;

constexpr int N_KEY_HEAD = 2, N_HEAD = 4; // the fewest that tell the mappings apart
constexpr int KEY_CHANNELS = N_KEY_HEAD * HEAD_DIM;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

} // namespace

int form_of(const Problem & p) {
    return bits_of(p.convolves(), p.gates_channels, p.beta_is_logit, p.norm.is_sigmoid,
                   p.mapping == HeadMapping::GROUPED);
}

Sample::Sample(Rig & rig, const Problem & real, int n_seq, int n_token)
    : problem{}, n_channel(2 * KEY_CHANNELS + N_HEAD * HEAD_DIM),
      states(rig.random(n_seq * N_HEAD * HEAD_STATE_SIZE, -1, 1)) {
    Problem & p = problem;
    p.n_seq = p.n_slot = n_seq;
    p.n_token = n_token;
    p.n_key_head = N_KEY_HEAD;
    p.n_head = N_HEAD;
    p.head_dim = HEAD_DIM;
    p.mapping = real.mapping;
    p.scale = real.scale;
    p.gates_channels = real.gates_channels;
    p.beta_is_logit = real.beta_is_logit;
    p.state_in = p.state_out = rig.place(states);
    p.ids = rig.place(std::vector<int32_t>{0, 1});
    p.stride_snapshot = int64_t(states.size());
    p.n_snapshot = 1;

    const int n_row = n_seq * n_token, gate_size = p.gates_channels ? HEAD_DIM : 1;
    const auto heads = [&](float * data, int64_t size, int64_t row) { return Heads{data, size, row, row * n_token}; };
    const float bound = real.normalises_qk ? 2 : 0.15f; // keys have about unit length
    std::vector<float> qkv = rig.random(n_row * n_channel, -bound, bound);
    std::vector<float> g = rig.random(n_row * N_HEAD * gate_size, -0.1f, 0), beta = rig.random(n_row * N_HEAD, 0, 1);
    float * const rows = rig.place(qkv);
    p.q = {heads(rows, HEAD_DIM, n_channel), {}, {}};
    p.k = {heads(rows + KEY_CHANNELS, HEAD_DIM, n_channel), {}, {}};
    p.v = {heads(rows + 2 * KEY_CHANNELS, HEAD_DIM, n_channel), {}, {}};
    p.g = heads(rig.place(g), gate_size, N_HEAD * gate_size);
    p.beta = heads(rig.place(beta), 1, N_HEAD);
    const Heads out = heads(rig.output(n_row * N_HEAD * HEAD_DIM), HEAD_DIM, N_HEAD * HEAD_DIM);
    if (p.beta_is_logit) {
        std::transform(beta.begin(), beta.end(), beta.begin(), sigmoid);
    }
    if (!real.convolves()) {
        p.out = out;
        recur(qkv, g, beta);
        return;
    }

    const std::vector<float> A = rig.random(N_HEAD, -0.5f, -0.05f), dt_bias = rig.random(N_HEAD * gate_size, -2, 0);
    const std::vector<float> weights = rig.random(HEAD_DIM, 0.5, 2), z = rig.random(n_row * N_HEAD * HEAD_DIM, -2, 2);
    p.normalises_qk = true;
    p.qk_epsilon = real.qk_epsilon;
    p.A = rig.place(A);
    p.dt_bias = rig.place(dt_bias);
    p.norm = {rig.place(weights), real.norm.epsilon, real.norm.is_sigmoid,
              heads(rig.place(z), HEAD_DIM, N_HEAD * HEAD_DIM), out};
    for (size_t i = 0; i < g.size(); ++i) {
        g[i] = std::log1p(std::exp(g[i] + dt_bias[i % dt_bias.size()])) * A[i / gate_size % N_HEAD];
    }
    recur(convolved(rig, qkv), g, beta);
    normalise(output, HEAD_DIM, p.norm.epsilon, weights);
    std::transform(output.begin(), output.end(), z.begin(), output.begin(),
                   [&](float y, float x) { return y * (p.norm.is_sigmoid ? sigmoid(x) : silu(x)); });
}

// Gives the problem its convolution, and leaves the next histories.
std::vector<float> Sample::convolved(Rig & rig, const std::vector<float> & rows) {
    Problem & p = problem;
    const int size = n_channel * CONV_HISTORY;
    const std::vector<float> weights = rig.random(n_channel * CONV_WIDTH, -1, 1);
    histories = rig.random(p.n_seq * size, -2, 2);
    float *const placed = rig.place(weights), *const cache = rig.place(histories);
    for (Input * input : {&p.q, &p.k, &p.v}) {
        const int64_t first = input->data - p.q.data;
        input->conv = {placed + first * CONV_WIDTH, nullptr, cache + first * CONV_HISTORY, size};
        input->next_history = {cache + first * CONV_HISTORY, nullptr, 0, size, 1, 1};
    }

    std::vector<float> active(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
        const size_t channel = i % n_channel, seq = i / n_channel / p.n_token;
        const float * const taps = &weights[channel * CONV_WIDTH];
        float * const history = &histories[seq * size + channel * CONV_HISTORY];
        active[i] = silu(std::inner_product(history, history + CONV_HISTORY, taps, taps[CONV_HISTORY] * rows[i]));
        *std::copy(history + 1, history + CONV_HISTORY, history) = rows[i];
    }
    return active;
}

void Sample::recur(const std::vector<float> & qkv, const std::vector<float> & g, const std::vector<float> & beta) {
    const Problem & p = problem;
    const auto factor = [&](const float * x) {
        return p.normalises_qk ? 1 / std::sqrt(dot(x, x, HEAD_DIM) + p.qk_epsilon) : 1;
    };
    for (size_t i = 0; i < beta.size(); ++i) {
        const int head = int(i % N_HEAD), row = int(i / N_HEAD);
        const float *const q = &qkv[row * n_channel + p.key_head_of(head) * HEAD_DIM], *const k = q + KEY_CHANNELS;
        const float * const v = &qkv[row * n_channel + 2 * KEY_CHANNELS + head * HEAD_DIM];
        const float of_q = factor(q) * p.scale, of_k = factor(k);
        float decays[HEAD_DIM];
        for (int j = 0; j < HEAD_DIM; ++j) {
            decays[j] = std::exp(g[p.gates_channels ? i * HEAD_DIM + j : i]);
        }
        for (int channel = 0; channel < HEAD_DIM; ++channel) {
            float * const state = &states[((row / p.n_token * N_HEAD + head) * HEAD_DIM + channel) * HEAD_DIM];
            std::transform(state, state + HEAD_DIM, decays, state, std::multiplies());
            const float delta = beta[i] * (v[channel] - dot(state, k, HEAD_DIM) * of_k) * of_k;
            std::transform(state, state + HEAD_DIM, k, state, [&](float s, float key) { return s + delta * key; });
            output.push_back(dot(state, q, HEAD_DIM) * of_q);
        }
    }
}

void Sample::compare_caches(Rig & rig) const {
    rig.compare(problem.state_out, states);
    if (problem.convolves()) {
        rig.compare(problem.q.next_history.data, histories);
    }
}

} // namespace ssd::delta_net
