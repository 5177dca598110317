// What the rules make of a graph. It holds only takes that give the results that the host would.

#pragma once

#include "graph/take.h"

namespace ssd::graph {

struct Refusal {
    const char * rule;
    std::string reason;
};

class Selection {
  public:
    explicit Selection(int n_node = 0) : claimed(n_node) {}

    const std::vector<Take> & takes() const { return all; }
    std::vector<Refusal> refusals;

    // Why `claim` cannot join the takes so far, or NULL: a node is taken twice, someone can see a result that goes
    // unwritten, or a read or write would pass another that touches the same bytes.
    const char * obstacle(const Nodes & nodes, const Claim & claim) const;

    // Throws its obstacle as a Mismatch.
    void add(const Nodes & nodes, Take take);

    bool is_claimed(int position) const { return claimed[position]; }
    bool is_replayable() const; // all its takes are

    // What the last step before `position` leaves in scratch, unless the tensor has been written since.
    Leftover leftover_at(const Nodes & nodes, int position) const;

    // Whether the steps before `position` leave this digest, and its sources have not been written since.
    bool has_digest_at(const Nodes & nodes, int position, const Digest & digest) const;

    // Counts and logs the takes and the refusals.
    void report() const;

  private:
    bool is_disturbed(const Nodes & nodes, const Claim & claim, const Access & access) const;
    bool is_written_between(const Nodes & nodes, const Tensor & tensor, const Step & step, int position) const;
    const Step * last_step_before(int position, bool needs_digest) const;

    std::vector<Take> all;
    std::vector<int> reach; // the last position of any take up to this one, so that a search can stop early
    std::vector<bool> claimed;
};

// It changes with any node or operand of the take, their addresses included.
size_t signature_of(const Nodes & nodes, const Take & take);

// The same for all that the rules can see of a graph. It stands in for the uid of a host that has none.
size_t signature_of(const Graph & graph);

template <class T> size_t mix(size_t hash, const T & value) {
    return hash * 0x9e3779b97f4a7c15 +
           std::hash<std::string_view>()({reinterpret_cast<const char *>(&value), sizeof value});
}

} // namespace ssd::graph
