#include "uploads/window.h"

#include "runtime/counters.h"
#include "runtime/log.h"
#include "uploads/policy.h"

#include <algorithm>

namespace ssd::uploads {

Window::Window(int ordinal, int64_t bytes, void * stream, Fetch fetch)
    : n_byte(bytes), slot_size(slot_bytes(bytes)), stream(stream), fetch(std::move(fetch)),
      memory(bus::card_memory(ordinal, bytes)), emptied(bytes / slot_size) {
    std::generate(emptied.begin(), emptied.end(), [&] { return bus::new_event(ordinal); });
    counters::uploads("windows", 1);
}

Window::~Window() {
    clear();
    try {
        bus::finish_stream(stream);
    } catch (const std::exception & error) {
        warn("%s", error.what());
    }
}

// The last go first, so that none begins meanwhile.
void Window::clear() noexcept {
    for (; !held.empty(); held.pop_back()) {
        held.back().ticket.call_off();
    }
    next = {};
}

void Window::advance(const Itinerary & itinerary, bool are_constant) {
    const auto is_ahead = [&](const Held & each) { return itinerary.here() < each.piece.end(); };
    const auto first_kept = std::find_if(held.begin(), held.end(), is_ahead);
    std::for_each(std::make_reverse_iterator(first_kept), held.rend(), [](Held & each) { each.ticket.call_off(); });
    held.erase(held.begin(), first_kept);

    while (held.size() < emptied.size()) {
        const std::optional<Piece> piece = itinerary.next_piece(next, slot_size, are_constant);
        if (!piece) {
            return;
        }
        const size_t slot = n_started % emptied.size();
        const Weights & weights = itinerary.all()[piece->start.index];
        counters::uploads("prefetched_bytes", piece->bytes);
        Held & added = held.emplace_back(Held{*piece, slot, {}});
        added.ticket = fetch({address_of(slot), weights.data + piece->start.offset, piece->bytes, emptied[slot].get()});
        next = piece->end();
        ++n_started;
    }
}

int64_t Window::deliver(const Place & place, char * to, int64_t bytes) {
    if (held.empty() || place < held.front().piece.start || !(place < held.front().piece.end())) {
        return 0;
    }
    const int64_t skipped = place.offset - held.front().piece.start.offset;
    held.front().ticket.finish();
    // The card idles until the last copy has been queued, so one takes all the adjacent slots that have arrived.
    auto end = held.begin() + 1;
    int64_t ready = held.front().piece.bytes - skipped;
    const auto continues = [&](const Held & before, const Held & each) {
        return before.piece.bytes == slot_size && each.slot == before.slot + 1 &&
               !(before.piece.end() < each.piece.start);
    };
    for (; ready < bytes && end != held.end() && continues(end[-1], *end) && end->ticket.has_landed(); ++end) {
        ready += end->piece.bytes;
    }
    bytes = std::min(bytes, ready);
    bus::copy(to, address_of(held.front().slot) + skipped, bytes, stream);
    std::for_each(held.begin(), end, [&](const Held & each) { bus::record(emptied[each.slot].get(), stream); });
    counters::uploads("prefetch_hit_bytes", bytes);
    return bytes;
}

} // namespace ssd::uploads
