// A way to queue work in the middle of the host's graph without cutting it.
//
// Just before the host's CUDA backend launches a product whose weights lie in a compute buffer, it asks the buffer's
// type for their size. A waypoint is a product of two numbers by two, and that question is our cue. Work that is then
// ordered against the host's stream by events becomes part of the CUDA graph that the host captures and replays.

#pragma once

#include "host/executor.h"
#include "host/small_tensors.h"

#include <deque>

namespace ssd::host {

class Waypoints {
  public:
    // Gets the number of the waypoint that the host has come to.
    using Visit = std::function<void(size_t)>;
    // Queues a copy of one float as a visit would queue its work.
    using Copy = std::function<void(float * to, const float * from)>;

    // No host promises to ask its question, so this tries it on the device. Throws an Error if the cue does not come
    // at the right place in the stream, whether the host launches, captures or replays.
    Waypoints(const Stock & stock, const Copy & copy);

    Tensor * node(size_t index);

    // `graph` holds the first `count` waypoints, in order. The host replays what it has captured for as long as its
    // nodes look the same, and then makes no visits. So `signature` must change whenever the work does. Returns the
    // host's status.
    int compute(Graph & graph, size_t count, uint64_t signature, const Visit & visit);

    struct Waypoint {
        Tensor weights, input, product;
    };

  private:
    void prove(const Copy & copy);

    const Stock stock;
    const SmallTensors memory;
    std::deque<Waypoint> waypoints; // the host knows nodes by their addresses
};

} // namespace ssd::host
