// The host gathers rows of both caches around a mixer. Beside the ubatch's own rows, it gathers those that only move to
// other cells, and copies them there. In most steps none moves, and those copies are empty.

#pragma once

#include "ops/mamba2/mixer/pattern.h"

#include <optional>

namespace ssd::short_mixer {

struct Gather {
    const graph::Tensor * node;
    int position;
    std::vector<int> empty_readers; // their positions
    bool is_needed;                 // by a node that is not the mixer's
};

// Of the mixer whose scan is at `position`: the one whose rows it convolves, in order.
std::optional<Gather> gather_of_histories(const graph::Nodes & nodes, const mixer::Pattern & mixer, int position);
// The one between its scan and its store. The scan itself reads the cache.
std::optional<Gather> gather_of_states(const graph::Nodes & nodes, const mixer::Pattern & mixer, int position);

// For fresh sequences the host fills one row of a cache with zeros, which they then start from.
struct Fill {
    int position, row;
};

// The nearest before `position`, if its row is one of the `n_row` from `stored` on, which the mixer then writes anyway.
std::optional<Fill> fill_before(const graph::Nodes & nodes, int position, const float * cache, int64_t row_size,
                                const float * stored, int n_row);

} // namespace ssd::short_mixer
