// What a take does to a graph: the nodes that it runs, and the memory that it reads and writes.
//
// The host's allocator reuses memory as if nodes ran one by one. A take runs them at other times and leaves some
// results unwritten, so the core checks its claim first: see Selection::obstacle().

#pragma once

#include "graph/nodes.h"

#include <climits>

namespace ssd::graph {

// Both ends are included.
struct Span {
    int first, last;

    static Span of(std::initializer_list<int> points) { return {std::min(points), std::max(points)}; }
    bool meets(const Span & other) const { return first <= other.last && other.first <= last; }
};

// A take numbers its own work in phases, such as its launches. Each ends before the next begins.
constexpr int LAST_PHASE = INT_MAX;

struct Access {
    Range range;
    bool is_write;
    Span positions; // covers the steps that make it, and the node for which the host would have
    Span phases;    // in which the bytes must stay as the take found or left them
    int over;       // the access that this write may overlap, as the kernel works in place; or -1
};

class Claim {
  public:
    std::vector<int> positions;    // of the nodes that the host leaves out, ascending
    std::vector<int> unwritten;    // those of them whose results never reach their memory
    std::vector<int> left_to_host; // nodes that read a part of one of those, which the take does write
    std::vector<Access> accesses;

    // The node at `position`, run in its place.
    static Claim of_node(const Nodes & nodes, int position);

    void add_result(int position);
    void add_intermediate(int position);
    void add_nodes(const std::vector<int> & chain, int result); // all others are intermediates

    // These return the access's number.
    int reads(const Range & range, Span positions, Span phases);
    int writes(const Range & range, Span positions, Span phases, int over = -1);

    bool has(int position) const { return std::binary_search(positions.begin(), positions.end(), position); }
    Span span() const { return {positions.front(), positions.back()}; }
    Span reach() const;     // that, and the positions of its accesses
    int next_phase() const; // after all that are named so far
};

} // namespace ssd::graph
