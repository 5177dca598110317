// The gated delta rule as the kernels see it, and the parts of a mixer that they can fold in.
//
// For each sequence and value head, with the state S[value channel][key channel], for each token:
//
//     S = S diag(exp(g))     S = S + beta (v - S k) k^T     out = scale S q
//
// All is F32 unless said otherwise. Shapes are written outermost first, and strides count elements.

#pragma once

#include "recurrent/convolution.h"

namespace ssd::delta_net {

constexpr int HEAD_DIM = 128; // of keys and of values
constexpr int HEAD_STATE_SIZE = HEAD_DIM * HEAD_DIM;

// [n_seq][n_token][head][HEAD_DIM or 1], of which the last axis is contiguous.
struct Heads {
    float * data;
    int64_t stride_head, stride_token, stride_seq;

    SSD_ANYWHERE float * at(int seq, int token, int head) const {
        return data + seq * stride_seq + token * stride_token + head * stride_head;
    }

    SSD_ANYWHERE bool is_aligned_to_quads() const {
        return is_aligned(data, 16) && (stride_head | stride_token | stride_seq) % 4 == 0;
    }
};

// q, k or v. Where `conv.weights` is set, it stands for the SiLU of its convolution, which has no bias. Channel c of
// head h is the convolution's channel h HEAD_DIM + c, and next_history.data points at this input's first channel.
struct Input : Heads {
    Convolution conv;          // a NULL history stands for zeros
    HistoryStore next_history; // no windows store nothing
};

// Which key head the value head h reads.
enum class HeadMapping {
    TILED,   // h % n_key_head, as in ggml
    GROUPED, // h / (n_head / n_key_head), as in flash-linear-attention
};

// Where `weights` is set: out = y / sqrt(mean(y^2) + epsilon) * weights * silu(z), over each head of the rule's output.
struct GatedNorm {
    const float * weights; // [HEAD_DIM]
    float epsilon;
    bool is_sigmoid; // the gate is sigmoid(z), as in Kimi's models
    Heads z, out;
};

struct Problem {
    int n_seq, n_token; // the tokens of each sequence
    int n_key_head, n_head;
    int head_dim;
    HeadMapping mapping;
    float scale;

    Input q, k; // n_key_head heads
    Input v;
    Heads g; // one value for each head, or with gates_channels one for each key channel, as in KDA
    Heads beta;
    Heads out; // with a norm it may be NULL, if the norm's output alone is wanted
    bool gates_channels;

    const float * state_in; // [n_slot][n_head][HEAD_DIM][HEAD_DIM]; NULL starts every sequence from zero
    const int32_t * ids;    // [n_seq], each sequence's slot; NULL means 0, 1, 2...
    int n_slot;

    // Snapshot i is the state before a sequence's last i tokens. Those from n_token on are not written.
    float * state_out; // [n_snapshot][n_seq][n_head][HEAD_DIM][HEAD_DIM]
    int64_t stride_snapshot;
    int n_snapshot; // at least 1

    // The rest is what a mixer adds, with the convolutions of q, k and v: all three or none.
    const int32_t * history_ids; // [n_seq], each sequence's row of the histories; NULL means 0, 1, 2...
    int n_history_row;           // where there are ids

    // A row of each cache that stands for zeros, whatever it holds, as does an id that is out of range.
    int zero_history_row = -1, zero_state_row = -1;

    bool normalises_qk; // each head x of q and k stands for x / sqrt(sum(x^2) + qk_epsilon)
    float qk_epsilon;
    bool beta_is_logit;    // beta stands for its sigmoid
    const float * A;       // [n_head]; where it is set, g stands for softplus(g + dt_bias) A
    const float * dt_bias; // [n_head], or with gates_channels [n_head][HEAD_DIM]; set with A
    GatedNorm norm;
    // The values of g and of beta that lie between one key head's and the next, as Qwen3-Next interleaves the two. Only
    // for grouped heads.
    int g_gap, beta_gap;

    // For the chunked kernels with no mixer: q, k, v and out are BF16, and their strides count pairs.
    bool is_bf16;

    SSD_ANYWHERE bool convolves() const { return v.conv.weights != nullptr; }
    SSD_ANYWHERE int heads_per_key() const { return n_head / n_key_head; }

    SSD_ANYWHERE int key_head_of(int head) const {
        return mapping == HeadMapping::TILED ? head % n_key_head : head / heads_per_key();
    }

    SSD_ANYWHERE const float * g_at(int seq, int token, int head) const {
        return g.at(seq, token, head) + key_head_of(head) * g_gap;
    }

    SSD_ANYWHERE const float * beta_at(int seq, int token, int head) const {
        return beta.at(seq, token, head) + key_head_of(head) * beta_gap;
    }

    // The i-th of the value heads that read a key head.
    SSD_ANYWHERE int value_head_of(int key_head, int i) const {
        return mapping == HeadMapping::TILED ? i * n_key_head + key_head : key_head * heads_per_key() + i;
    }

    // NULL stands for zeros, here and below.
    SSD_ANYWHERE const float * first_state(int seq, int head) const {
        const int slot = ids ? ids[seq] : seq;
        const bool is_held = state_in && slot >= 0 && slot < n_slot && slot != zero_state_row;
        return is_held ? state_in + (int64_t(slot) * n_head + head) * HEAD_STATE_SIZE : nullptr;
    }

    // [channel][CONV_HISTORY]
    SSD_ANYWHERE const float * first_history(const Input & input, int seq) const {
        const int row = history_ids ? history_ids[seq] : seq;
        const bool is_held =
            input.conv.history && row >= 0 && (!history_ids || row < n_history_row) && row != zero_history_row;
        return is_held ? input.conv.history + row * input.conv.history_stride_seq : nullptr;
    }

    SSD_ANYWHERE float * snapshot(int i, int seq, int head) const {
        return state_out + i * stride_snapshot + (int64_t(seq) * n_head + head) * HEAD_STATE_SIZE;
    }
};

} // namespace ssd::delta_net
