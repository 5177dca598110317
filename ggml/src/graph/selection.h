// What the rules make of a graph. It holds only takes that give the results that the host would.

#pragma once

#include "graph/take.h"

namespace ssd::graph {

struct Refusal {
    const char * rule;
    std::string reason;
    int position;
    double saving = -INFINITY; // of a take that was given back
};

constexpr const char * SAVES_TOO_LITTLE = "it would save less than a waypoint costs";

class Selection {
  public:
    explicit Selection(int n_node = 0) : claimed(n_node) {}

    const std::vector<Take> & takes() const { return all; }
    std::vector<Take> & takes() { return all; } // their claims must stay as they are
    std::vector<Refusal> refusals;

    // Why `claim` cannot join the takes so far, or NULL: a node is taken twice, someone can see a result that goes
    // unwritten, or a read or write would pass another that touches the same bytes.
    const char * obstacle(const Nodes & nodes, const Claim & claim) const;

    void add(Take take); // which has no obstacle

    // Takes one out, so that its rule can be asked again, and puts one with the same nodes and steps in its place.
    void vacate(size_t index);
    void refill(size_t index, Take take);

    // The host then touches more memory, so a take that overlaps one of those may have to go too.
    void give_back(const Nodes & nodes, const std::vector<bool> & is_given_back, const char * reason);

    bool is_claimed(int position) const { return claimed[position]; }
    bool is_replayable() const; // all its takes are

    std::vector<const Step *> steps() const; // in the order in which they run

    // The positions in `span` of the nodes that do work, and that neither a take nor `claim` has.
    std::vector<int> host_work(const Nodes & nodes, const Claim & claim, Span span) const;

    // Whether a node or a take writes `tensor` from the position `first` on, and before `end`.
    bool is_written(const Nodes & nodes, const Tensor & tensor, int first, int end) const;

    // Counts and logs the takes and the refusals.
    void report() const;

  private:
    bool is_disturbed(const Nodes & nodes, const std::vector<int> & of_host, const Access & access) const;

    std::vector<Take> all;
    std::vector<int> reach; // the last position of any take up to this one, so that a search can stop early
    std::vector<bool> claimed;
};

} // namespace ssd::graph
