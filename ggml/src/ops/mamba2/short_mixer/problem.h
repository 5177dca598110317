// A mixer of short sequences, which works on the caches in place.

#pragma once

#include "ops/mamba2/scan/problem.h"
#include "recurrent/cache_rows.h"
#include "recurrent/finish.h"

namespace ssd::short_mixer {

constexpr int MOST_TOKENS = 64; // of a sequence

struct Problem : CacheRows {
    ScanProblem scan;     // its y and its state_out are not used
    FinishProblem finish; // `states` holds those of crossed sequences between the launches; `in` is not used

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

    // NULL stands for zeros.
    SSD_ANYWHERE const float * first_state(int seq) const {
        return scan.ids && scan.ids[seq] == zero_state_row ? nullptr : scan.first_state(seq, 0);
    }
};

} // namespace ssd::short_mixer
