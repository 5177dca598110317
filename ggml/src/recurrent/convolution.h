// The short causal convolution before a recurrence, and the history that it carries from one step to the next.

#pragma once

#include "runtime/arithmetic.h"

namespace ssd {

constexpr int CONV_WIDTH = 4;
constexpr int CONV_HISTORY = CONV_WIDTH - 1;

// Where `weights` is set, a row of F32 values stands for silu(bias + the causal convolution of the rows up to it).
struct Convolution {
    const float * weights; // [channel][CONV_WIDTH], aligned to 16 bytes
    const float * bias;    // [channel]
    const float * history; // [n_seq][channel][CONV_HISTORY], the tokens before the first
    int64_t history_stride_seq;

    SSD_ANYWHERE Convolution from_channel(int64_t channel) const {
        return {weights + channel * CONV_WIDTH, bias + channel, history + channel * CONV_HISTORY, history_stride_seq};
    }

    // `token` is -3, -2 or -1.
    SSD_ANYWHERE float before_start(int seq, int token, int channel) const {
        return history[seq * history_stride_seq + channel * CONV_HISTORY + CONV_HISTORY + token];
    }
};

// Where the convolution's next history goes. Of n_window windows, the last ends at the last token, the one before it a
// token earlier, and so on.
struct HistoryStore {
    float * data;          // [slot][n_seq][channel][CONV_HISTORY]
    const int32_t * slots; // [n_window]; NULL counts down to slot 0
    int64_t stride_slot, stride_seq;
    int n_window, n_slot;

    SSD_ANYWHERE int slot_of(int window) const { return slots ? slots[window] : n_window - 1 - window; }
};

// For one channel of one sequence of F32 rows: copies its history to `staged`, and stores the next.
SSD_ANYWHERE void stage_history(const Convolution & conv, const HistoryStore & store, const ggml_ssd_rows & rows,
                                int n_token, int seq, int channel, float * staged) {
    for (int i = 0; i < CONV_HISTORY; ++i) {
        staged[i] = conv.before_start(seq, i - CONV_HISTORY, channel);
    }
    const float * column = static_cast<const float *>(rows.data) + seq * rows.stride_seq + channel;
    for (int window = 0; window < store.n_window; ++window) {
        const int slot = store.slot_of(window);
        const int first = n_token - CONV_HISTORY - (store.n_window - 1 - window);
        for (int i = 0; i < CONV_HISTORY && slot >= 0 && slot < store.n_slot; ++i) {
            const int token = first + i;
            store.data[slot * store.stride_slot + seq * store.stride_seq + channel * CONV_HISTORY + i] =
                token < 0 ? conv.before_start(seq, token, channel) : column[token * rows.stride_token];
        }
    }
}

} // namespace ssd
