// A mixer of short sequences, which works on the caches in place.

#pragma once

#include "ops/mixer/problem.h"
#include "ops/scan/problem.h"

namespace ssd::short_mixer {

constexpr int MOST_TOKENS = 64; // of a sequence

struct Problem {
    ScanProblem scan;     // its y and its state_out are not used
    FinishProblem finish; // `states` holds those of crossed sequences between the launches; `in` is not used

    // Sequence s starts from the row history_ids[s] of scan.conv.history, or from row s where this is NULL.
    const int32_t * history_ids = nullptr;
    int n_history_row = 0;

    // A row of each cache that stands for zeros, whatever it holds; or -1.
    int zero_history_row = -1, zero_state_row = -1;

    // Snapshot k of sequence s goes to the row first_row + s + k snapshot_rows of scan.state_in.
    int first_row = 0, snapshot_rows = 0;

    bool norms_last = false; // in a launch of its own, as the output lies over `finish.states`
    bool is_settled = false; // no earlier node of the graph writes any input but x, dt and z

    // A *lone* mixer has one token of one sequence, and one launch. It leaves the norm to the product after it.
    float * lone_output = nullptr;

    SSD_ANYWHERE bool is_lone() const { return lone_output; }
    bool has_one_token() const {
        return scan.n_token == 1 && scan.next_history.n_window == 1 && finish.n_snapshot == 1;
    }
    SSD_ANYWHERE int d_inner() const { return scan.n_head * scan.head_dim; }
    SSD_ANYWHERE int history_size() const { return scan.n_channel() * CONV_HISTORY; }
    SSD_ANYWHERE int64_t state_size() const { return scan.n_head * scan.head_state_size(); }

    SSD_ANYWHERE bool writes_row(int seq, int row) const {
        const int64_t past = int64_t(row) - first_row - seq;
        return past >= 0 && past % snapshot_rows == 0 && past / snapshot_rows < finish.n_snapshot;
    }

    // NULL stands for zeros.
    SSD_ANYWHERE const float * first_state(int seq) const {
        return scan.ids && scan.ids[seq] == zero_state_row ? nullptr : scan.first_state(seq, 0);
    }

    SSD_ANYWHERE const float * first_history(int seq) const {
        const int row = history_ids ? history_ids[seq] : seq;
        return row >= 0 && row < n_history_row && row != zero_history_row
                   ? scan.conv.history + row * scan.conv.history_stride_seq
                   : nullptr;
    }
};

} // namespace ssd::short_mixer
