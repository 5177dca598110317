// Memory on the card into which weights are fetched before the host asks for them. It is a ring of slots, so a tensor
// that is larger than the window flows through it.

#pragma once

#include "uploads/itinerary.h"
#include "uploads/mover.h"

#include <functional>

namespace ssd::uploads {

class Window {
  public:
    using Fetch = std::function<Mover::Ticket(const Mover::Job &)>;

    // Copies out of the window go on `stream`.
    Window(int ordinal, int64_t bytes, void * stream, Fetch fetch);
    ~Window();

    int64_t size() const { return n_byte; }

    // Gives up the pieces that the host has passed, and starts on the next ones.
    void advance(const Itinerary & itinerary, bool are_constant);

    // Queues a copy of up to `bytes` from `place` on, once they have arrived. Returns how many, which may be none.
    int64_t deliver(const Place & place, char * to, int64_t bytes);

    // Gives up every piece.
    void clear() noexcept;

  private:
    struct Held {
        Piece piece;
        size_t slot;
        Mover::Ticket ticket;
    };

    char * address_of(size_t slot) const { return static_cast<char *>(memory.get()) + slot * slot_size; }

    const int64_t n_byte, slot_size;
    void * const stream;
    const Fetch fetch;
    const bus::Owned memory;
    std::vector<bus::Owned> emptied; // for each slot, an event after the last copy out of it
    std::deque<Held> held;
    size_t n_started = 0;
    Place next{};
};

} // namespace ssd::uploads
