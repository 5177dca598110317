// A whole mixer of short sequences, which works on the caches in place.

#pragma once

#include "ops/delta_net/problem.h"

namespace ssd::short_delta_net {

using delta_net::HEAD_DIM, delta_net::HEAD_STATE_SIZE;

constexpr int MOST_TOKENS = 64; // of a sequence

struct Problem {
    // It has every part and a dense output. A row of its histories holds q, k and v side by side, so q's store stands
    // for all three. No snapshot is from before the first token.
    delta_net::Problem mixer;

    bool is_settled = false; // no earlier node of the graph writes the caches, the ids or the weights

    // [n_snapshot][n_seq][n_head][HEAD_STATE_SIZE], for the states of crossed sequences between the launches: see
    // recurrent/cache_rows.h. NULL puts them in scratch.
    float * waiting_states = nullptr;

    // A *lone* mixer has one token of one sequence, and one launch. It leaves the norm to the product after it, and
    // writes [2][d_inner] here: the rule's output, and then the norm's weights times its gate.
    float * lone_output = nullptr;

    SSD_ANYWHERE bool is_lone() const { return lone_output; }
    SSD_ANYWHERE bool may_cross() const { return mixer.ids && mixer.n_seq > 1; }
    SSD_ANYWHERE int d_inner() const { return mixer.n_head * HEAD_DIM; }
    SSD_ANYWHERE int key_channels() const { return mixer.n_key_head * HEAD_DIM; }
    SSD_ANYWHERE int history_size() const { return (2 * key_channels() + d_inner()) * CONV_HISTORY; }
    SSD_ANYWHERE int64_t state_size() const { return int64_t(mixer.n_head) * HEAD_STATE_SIZE; }
};

} // namespace ssd::short_delta_net
