// The last step of a mixer: the grouped RMS norm, and the states' way into the cache where the scan could not put them.

#pragma once

#include "recurrent/convolution.h"

namespace ssd {

constexpr int MAX_NORM_LENGTH = 32768; // what one block holds in registers

// Everything is F32, aligned to 16 bytes, and in multiples of four.
struct FinishProblem {
    const float * in;      // [n_row][length]
    float * out;           // the same as `in`, or apart from it
    const float * weights; // [n_group][length]; NULL copies the rows as they are
    float epsilon;
    int n_row;
    int n_group;
    int length;

    const float * states; // [n_snapshot][snapshot_size]
    float * cache;
    int64_t cache_stride_snapshot;
    int64_t snapshot_size;
    int n_snapshot; // 0 copies nothing
};

// The same after a short step, which works on the caches in place. It also stores the histories, and of the states
// only those of crossed sequences.
struct CommitProblem {
    FinishProblem finish;
    HistoryStore next_history;
    const float * histories; // [n_seq][n_window][history_size]
    const int * crossed;     // [n_seq]
    int n_seq, history_size;
    int64_t state_size; // of a sequence
    bool norms_last;    // in a launch of its own, as the output lies over `finish.states`
};

} // namespace ssd
