// The host gathers rows of both caches around a mixer. Beside the ubatch's own rows, it gathers those that only move to
// other cells, and copies them there. In most steps none moves, and those copies are empty.

#pragma once

#include "graph/claim.h"
#include "graph/patterns/mixers.h"

#include <functional>
#include <optional>

namespace ssd::patterns {

struct Gather {
    const Tensor * node;
    int position;
    std::vector<int> empty_readers; // their positions
    bool is_needed;                 // by a node that is not the mixer's

    const Tensor & cache() const { return *node->src[0]; }
    const Tensor & ids() const { return *node->src[1]; }
    void elide_in(Claim & claim) const;
};

// Of the mixer whose recurrence is at `position`: the one that gives exactly `rows`, one for each sequence.
std::optional<Gather> gather_of(const Nodes & nodes, const MixerNodes & mixer, const Tensor & rows, int position);
// The one from `cache` between the recurrence and its store, where the recurrence itself reads the cache.
std::optional<Gather> gather_after(const Nodes & nodes, const MixerNodes & mixer, const float * cache, int position);

// For fresh sequences the host fills one row of a cache with zeros, which they then start from.
struct Fill {
    int position, row;
};

// The nearest before `position`, if its row is one of the `n_row` from `stored` on, which the mixer then writes anyway.
std::optional<Fill> fill_before(const Nodes & nodes, int position, const float * cache, int64_t row_size,
                                const float * stored, int n_row);

// Whether these are leaves of the graph that no node before `position` writes, but for those that are taken over.
bool are_settled(const Nodes & nodes, const std::vector<const Tensor *> & bases, int position,
                 const std::function<bool(int position)> & is_taken_over);

} // namespace ssd::patterns
