// The rows of the caches that a short step's sequences start from and write, in place.
//
// A sequence is *crossed* if another starts from one of the rows that it writes. Its states must then wait elsewhere
// until all have been read. Only the device knows which are: a replayed graph gets new rows.

#pragma once

#include "recurrent/convolution.h"

namespace ssd {

struct CacheRows {
    // Sequence s starts from the row history_ids[s] of the histories, or from row s where this is NULL.
    const int32_t * history_ids = nullptr;
    int n_history_row = 0;

    // A row of each cache that stands for zeros, whatever it holds; or -1.
    int zero_history_row = -1, zero_state_row = -1;

    // Snapshot k of sequence s goes to the row first_row + s + k snapshot_rows of the states.
    int first_row = 0, snapshot_rows = 0;

    SSD_ANYWHERE bool writes_row(int seq, int row, int n_snapshot) const {
        const int64_t past = int64_t(row) - first_row - seq;
        return past >= 0 && past % snapshot_rows == 0 && past / snapshot_rows < n_snapshot;
    }

    // NULL stands for zeros.
    SSD_ANYWHERE const float * first_history(const Convolution & conv, int seq) const {
        const int row = history_ids ? history_ids[seq] : seq;
        return row >= 0 && row < n_history_row && row != zero_history_row ? conv.history + row * conv.history_stride_seq
                                                                          : nullptr;
    }
};

} // namespace ssd
