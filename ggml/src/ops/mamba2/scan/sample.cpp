#include "ops/mamba2/scan/sample.h"

#include <utility>

namespace ssd::scan {
namespace {

using Values = std::vector<float>;

// Takes one token's x, B and C through the convolution, and moves the history on.
void convolve(float * row, float * history, const Values & weights, const Values & bias) {
    for (size_t c = 0; c < bias.size(); ++c, history += CONV_HISTORY) {
        const float * const w = &weights[c * CONV_WIDTH];
        const float sum = bias[c] + graph::dot(w, history, CONV_HISTORY) + w[CONV_HISTORY] * row[c];
        std::copy(history + 1, history + CONV_HISTORY, history);
        history[CONV_HISTORY - 1] = std::exchange(row[c], graph::silu(sum));
    }
}

} // namespace

Sample::Sample(graph::Rig & rig, const ScanProblem & like, int n_seq, int n_token) : problem(ggml_ssd_scan_params{}) {
    ScanProblem & p = problem;
    p.n_head = 2;
    p.n_group = 1;
    p.head_dim = like.head_dim;
    p.d_state = like.d_state;
    p.n_seq = p.n_slot = n_seq;
    p.n_token = n_token;
    const int n_row = n_seq * n_token, inner = p.n_head * p.head_dim, n_channel = p.n_channel();
    const bool is_mixer = like.is_mixer();
    const auto rows_of = [&](float * data, int64_t stride) {
        return ggml_ssd_rows{data, stride, stride * n_token, GGML_SSD_F32};
    };

    // A row has x, B, C and z. The state lasts for tens of tokens, so that what a chunk carries counts.
    const int pitch = round_up(n_channel + inner, 4);
    Values rows = rig.random(n_row * pitch, -1, 1);
    const Values dt = rig.random(n_row * p.n_head, -2, 0), A = rig.random(p.n_head, -0.2f, -0.05f);
    const Values dt_bias = rig.random(p.n_head, -1, 0), D = rig.random(p.n_head, 0.5, 1);
    const Values weights = rig.random(n_channel * CONV_WIDTH, -1, 1), bias = rig.random(n_channel, -0.5, 0.5);
    states = rig.random(n_seq * inner * p.d_state, -1, 1);
    histories = rig.random(n_seq * n_channel * CONV_HISTORY, -1, 1);
    y.resize(n_row * inner);

    float * const placed = rig.place(rows);
    p.x = rows_of(placed, pitch);
    p.B = rows_of(placed + inner, pitch);
    p.C = rows_of(placed + inner + p.d_state, pitch);
    p.dt = rows_of(rig.place(dt), p.n_head);
    p.y = rows_of(rig.output(y.size()), inner);
    p.A = rig.place(A);
    p.state_in = rig.place(states);
    p.state_out = rig.output(states.size());
    if (is_mixer) {
        p.conv = {rig.place(weights), rig.place(bias), rig.place(histories), n_channel * CONV_HISTORY};
        p.next_history = {rig.output(histories.size()), nullptr, 0, n_channel * CONV_HISTORY, 1, 1};
        p.dt_bias = rig.place(dt_bias);
        p.D = rig.place(D);
        p.z = rows_of(placed + n_channel, pitch);
    }

    for (int token = 0; token < n_row; ++token) {
        const int seq = token / n_token;
        float * const x = &rows[token * pitch];
        const float *const B = x + inner, *const C = B + p.d_state, *const z = x + n_channel;
        if (is_mixer) {
            convolve(x, &histories[seq * n_channel * CONV_HISTORY], weights, bias);
        }
        for (int head = 0; head < p.n_head; ++head) {
            const float d = std::log1p(std::exp(dt[token * p.n_head + head] + (is_mixer ? dt_bias[head] : 0)));
            const float decay = std::exp(d * A[head]);
            for (int c = head * p.head_dim; c < (head + 1) * p.head_dim; ++c) {
                float * const state = &states[(seq * inner + c) * p.d_state];
                std::transform(state, state + p.d_state, B, state,
                               [=, u = d * x[c]](float s, float b) { return decay * s + u * b; });
                const float read = graph::dot(state, C, p.d_state);
                y[token * inner + c] = is_mixer ? (read + D[head] * x[c]) * graph::silu(z[c]) : read;
            }
        }
    }
}

} // namespace ssd::scan
