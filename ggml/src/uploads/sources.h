// The host's buffers that hold weights which it uploads, and which of them are pinned.

#pragma once

#include "uploads/bus.h"
#include "uploads/machine.h"

#include <chrono>
#include <functional>
#include <map>

namespace ssd::uploads {

// A buffer is pinned whole, so no tensor lies partly in pinned memory.
struct Source {
    const char * data;
    int64_t bytes;

    bool is_examined = false;
    bool came_pinned = false;
    std::shared_ptr<WatchedFile> file{}; // that it is a read-only mapping of; with none, it may change unseen
    bus::Owned pin{};
    int64_t moved_bytes = 0; // while it was not pinned

    bool is_pinned() const { return came_pinned || pin; }
};

class Sources {
  public:
    // `quiesce` ends all reading of any source, and gives up all that was fetched ahead.
    explicit Sources(std::function<void()> quiesce) : quiesce(std::move(quiesce)) {}

    void add(const void * buffer, const char * data, int64_t bytes);
    void remove(const void * buffer);

    Source * holding(const char * data, int64_t bytes);

    // Pins up to `allowance` bytes, or unpins, by the memory that there is now. `lent_bytes` of the card are ours, and
    // can be given up.
    void review(int ordinal, int64_t allowance, int64_t lent_bytes);

    // As the last review found.
    Method method() const { return chosen; }

    // If the source's file has been written to, nothing stays pinned or fetched. Its old pages may no longer be its
    // own.
    void check_file(Source & source);

  private:
    void examine(int ordinal);
    Method choose();
    void pin(Source & source, int ordinal, int64_t lent_bytes);
    void unpin(Source & source) noexcept;
    void unpin_all();
    bool is_any_pinned() const;

    const std::function<void()> quiesce;
    std::map<const void *, Source> sources; // by buffer
    Method chosen = Method::STAGE;
    std::chrono::steady_clock::time_point choose_again{};
    bool was_refused = false;
};

} // namespace ssd::uploads
