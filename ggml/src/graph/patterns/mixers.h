// What every recurrent layer's mixer has around its recurrence:
//
//     window = concat(history, transpose(rows))    history_store copies its last columns to the cache
//     conv(window)
//     recurrence                                   state_store copies its states to the cache

#pragma once

#include "graph/nodes.h"
#include "recurrent/finish.h"

namespace ssd::patterns {

using namespace graph;

constexpr const char * UNALIGNED_ROWS = "its rows are not aligned to 16 bytes";

// The nodes of a mixer, as far as they have been matched. Each match throws a Mismatch where they are anything else.
class MixerNodes {
  public:
    int position_of(const Tensor * member) const;
    int last_position() const { return *std::max_element(positions.begin(), positions.end()); }
    bool is_store(const Tensor * member) const; // to one of the caches
    // Whether the mixer reads this operand of a member from memory.
    bool is_input(const Tensor * member, const Tensor * operand) const;

    std::vector<const Tensor *> members;
    const Tensor *window = nullptr, *history_store = nullptr, *state_store = nullptr; // of several, the last matched

  protected:
    // The recurrence is at `position`.
    MixerNodes(const Nodes & nodes, int position);

    void add(const Tensor & node);
    const Tensor & member(const Tensor * node, std::string_view op, int n_source, int n_param, const char * otherwise);
    const Tensor * reader_of(const Tensor & member, std::string_view op, int operand) const;

    // Of `sizes` [channel, token, sequence]. The result has no bias. The window's second operand is the rows.
    Convolution match_convolution(const Tensor * conv, const Sizes & sizes, const char * otherwise);
    HistoryStore match_history_store();
    // Sets the part of `finish` that copies from `states`, which has `size` values for a sequence.
    void match_state_store(FinishProblem & finish, float * states, int64_t size, int n_seq, int n_snapshot);

    const Nodes & nodes;
    const int position;

  private:
    bool match_countdown(const Tensor & slots);

    std::vector<int> positions; // of each member
};

} // namespace ssd::patterns
