// What both rules need to run a whole mixer as one step, in the place of its last node, on the caches themselves.

#pragma once

#include "graph/patterns/gathers.h"
#include "ops/delta_net/pattern.h"

namespace ssd::delta_net {

// The output is written only once all of q, k, v, g and beta have been read.
enum Phase { RECURRING, NORMING };

// Which of the host's work on the caches the kernels do as well.
struct CacheWork {
    bool gathers_histories, gathers_states, takes_fills;
};

class Mixer : public Pattern {
  public:
    Mixer(const Nodes & nodes, int position, bool takes_copy);

    // The best first. The last leaves it all to the host.
    std::vector<CacheWork> choices() const;

    Problem problem_with(const CacheWork & work) const;

    // It has all but the output: neither its node nor its memory. Gives the number of the access to z as well.
    std::pair<Claim, int> claim(const CacheWork & work, Phase last_of_z) const;
    Span until_last(const Tensor * member) const { return {position_of(member), last_position()}; }

    // Whether no earlier node of the graph writes the caches, the ids or the weights.
    bool is_settled(const CacheWork & work) const;

  private:
    template <class Visit> void for_inputs(const CacheWork & work, Visit visit) const;

    std::optional<Gather> histories, states; // those that nothing else needs
    std::optional<Fill> history_fill, state_fill;
};

} // namespace ssd::delta_net
