// A scan as the kernels see it: the C API's parameters, and the parts of a mixer that they can fold in.

#pragma once

#include "recurrent/convolution.h"

namespace ssd {

struct ScanProblem : ggml_ssd_scan_params {
    ScanProblem() = default;
    explicit ScanProblem(const ggml_ssd_scan_params & params) : ggml_ssd_scan_params(params) {
        n_snapshot = greater(n_snapshot, 1);
    }

    // A mixer sets all of these. Its rows and states are F32, all but dt are plain, and each token's x, B and C are
    // adjacent.
    Convolution conv{}; // over the channels of x, B and C
    HistoryStore next_history{};
    const float * dt_bias = nullptr; // [n_head], added to dt
    const float * D = nullptr;       // [n_head]
    ggml_ssd_rows z{};               // with the strides of x; y becomes (y + D x) silu(z)
    int64_t stride_snapshot = 0;     // of state_out; 0 where it is contiguous

    // A gated scan is no mixer. Its rows but dt are plain BF16.
    bool is_gated = false;
    ggml_ssd_scan_gate gate{};

    SSD_ANYWHERE bool is_mixer() const { return conv.weights != nullptr; }
    SSD_ANYWHERE int n_channel() const { return n_head * head_dim + 2 * n_group * d_state; }
    SSD_ANYWHERE Convolution conv_B() const { return is_mixer() ? conv.from_channel(n_head * head_dim) : conv; }
    SSD_ANYWHERE Convolution conv_C() const { return is_mixer() ? conv_B().from_channel(n_group * d_state) : conv; }
    SSD_ANYWHERE int heads_per_group() const { return n_head / n_group; }
    SSD_ANYWHERE int64_t head_state_size() const { return int64_t(head_dim) * d_state; }

    // Whether a token of a ragged batch is in no sequence. Its y is zero.
    SSD_ANYWHERE bool is_padding(int token) const { return token < cu_seqlens[0] || token >= cu_seqlens[n_seq]; }

    // NULL stands for zeros.
    SSD_ANYWHERE const float * first_state(int seq, int head) const {
        const int slot = ids ? ids[seq] : seq;
        return state_in && slot >= 0 && slot < n_slot ? state_in + (int64_t(slot) * n_head + head) * head_state_size()
                                                      : nullptr;
    }

    SSD_ANYWHERE float * snapshot(int k, int seq, int head) const {
        const int64_t stride = stride_snapshot ? stride_snapshot : int64_t(n_seq) * n_head * head_state_size();
        return state_out + k * stride + (int64_t(seq) * n_head + head) * head_state_size();
    }
};

constexpr int GATED_D_STATE = 128;

// Whether every row has this type and starts on 16 bytes, and the bytes from one to the next are an int.
SSD_ANYWHERE bool is_plain(const ggml_ssd_rows & rows, int type = GGML_SSD_F32) {
    return rows.type == type && is_aligned(rows.data, 16) &&
           (rows.stride_token | rows.stride_seq) % (16 / type_size(type)) == 0 && uint64_t(rows.stride_token) < 1 << 29;
}

} // namespace ssd
