// The weights that a graph uploads, in order, how far the host has come in them, and what to fetch next. A *pass* is
// one run of the graph, and a *visit* is the host's copies of one tensor in it. Nothing here touches memory or a card.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

namespace ssd::uploads {

struct Weights {
    const char * data;
    int64_t bytes;
    int64_t n_token;
    double tokens_of_expert; // on average; infinite where all of the tensor is used
};

struct Place {
    int64_t pass;
    int index; // of the tensor
    int64_t offset;

    bool operator<(const Place & o) const {
        return std::tie(pass, index, offset) < std::tie(o.pass, o.index, o.offset);
    }
};

// Some bytes of one tensor.
struct Piece {
    Place start;
    int64_t bytes;

    Place end() const { return {start.pass, start.index, start.offset + bytes}; }
};

class Itinerary {
  public:
    // The next pass is of this graph. Returns whether pieces that were chosen for it still hold.
    bool announce(const std::vector<Weights> & graph);

    // The tensor's index, or -1.
    int find(const char * data, int64_t bytes) const;
    const std::vector<Weights> & all() const { return list; }

    // A visit. `arrive` returns whether it is the first of a pass.
    bool arrive(int index);
    void ask(int64_t offset, int64_t bytes);
    void move_to(int64_t offset) { at.offset = offset; }
    void leave();

    bool is_visiting(int index) const { return is_in_visit && at.index == index; }
    const Place & here() const { return at; }

    int64_t bytes() const;
    int64_t bytes_worth_fetching() const;

    // Whether the host has run a whole pass with as many tokens as this one.
    bool is_rehearsed() const { return n_token <= most_rehearsed; }

    // The first piece from `from` on that is worth fetching. Before its pass has begun, it is so only if the weights
    // cannot change. One of the next pass also needs this batch to be as large as any, so that the prompt may go on.
    std::optional<Piece> next_piece(Place from, int64_t most_bytes, bool are_constant) const;

  private:
    bool is_wanted(const Weights & weights) const;
    void end_pass();
    void note_use(const Weights & weights, int64_t bytes);

    std::vector<Weights> list;
    std::map<const char *, int> indices;
    std::map<const char *, double> unused_shares;
    Place at{};
    bool is_in_pass = false, is_in_visit = false;
    int64_t asked_bytes = 0;
    int64_t n_token = 0, most_announced = 0, most_rehearsed = 0;
};

} // namespace ssd::uploads
