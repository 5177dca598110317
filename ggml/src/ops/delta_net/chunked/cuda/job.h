// What the launches of one segment share.

#pragma once

#include "ops/delta_net/chunked/layouts.h"
#include "ops/delta_net/chunked/plan.h"
#include "runtime/cuda/launching.h"

namespace ssd::delta_net::chunked {

struct Job : Problem {
    Chunks chunks;
    int first_chunk, n_chunk; // of the segment

    KeyOperands * all_keys;   // [n_seq][n_key_operand][n_chunk]
    HeadOperands * all_heads; // [n_seq][n_head][n_chunk]
    float * value_history;    // these two are as in Plan, or NULL
    float * first_states;

    SSD_ANYWHERE KeyOperands & keys(int seq, int index, int chunk) const {
        return all_keys[(int64_t(seq) * n_key_operand(*this) + index) * n_chunk + chunk - first_chunk];
    }

    SSD_ANYWHERE HeadOperands & operands(int seq, int head, int chunk) const {
        return all_heads[(int64_t(seq) * n_head + head) * n_chunk + chunk - first_chunk];
    }

    // `token` is -3, -2 or -1.
    SSD_ANYWHERE float * value_before_start(int seq, int token, int head) const {
        return value_history + ((int64_t(seq) * CONV_HISTORY + CONV_HISTORY + token) * n_head + head) * HEAD_DIM;
    }

    SSD_ANYWHERE float * gathered_state(int seq, int head) const {
        return first_states + (int64_t(seq) * n_head + head) * HEAD_STATE_SIZE;
    }
};

void prepare_head_gates(const Job & job, cudaStream_t stream);
void prepare_channel_gates(const Job & job, cudaStream_t stream);
void recur(const Job & job, const Plan & plan, cudaStream_t stream);
void normalise(const Problem & problem, const Plan & plan, cudaStream_t stream);

} // namespace ssd::delta_net::chunked
