// Whole tensors on their way to one buffer, as few ranges of bytes.

#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

namespace ssd::host {

class StagedInputs {
  public:
    // Copying more than this into our memory takes about as long as the host's own copy to the card.
    static constexpr size_t MOST_TENSOR_BYTES = 64 << 10;
    static constexpr size_t CAPACITY = 4 * MOST_TENSOR_BYTES, MOST_RANGES = 64;

    struct Range {
        char * to;
        const char * from;
        size_t bytes;
    };

    // `memory` has CAPACITY bytes.
    explicit StagedInputs(char * memory) : memory(memory) {
        all.reserve(MOST_RANGES);
        queued.reserve(MOST_RANGES);
    }

    const std::vector<Range> & ranges() const { return all; }
    bool has_queued() const { return !queued.empty(); }

    void clear() {
        all.clear();
        queued.clear();
    }

    // False if it does not fit. The allocator pads each tensor to `alignment`, so one that follows the last joins its
    // range, together with the padding.
    bool add(char * to, const void * from, size_t bytes, size_t alignment) {
        const Range last = all.empty() ? Range{nullptr, memory, 0} : all.back();
        const size_t end = last.from - memory + last.bytes;
        const size_t padding = (alignment - last.bytes % alignment) % alignment;
        const bool joins = !all.empty() && to == last.to + last.bytes + padding;
        if (bytes > MOST_TENSOR_BYTES || end + padding + bytes > CAPACITY || (!joins && all.size() == MOST_RANGES)) {
            return false;
        }
        std::memset(memory + end, 0, padding);
        std::memcpy(memory + end + padding, from, bytes);
        if (joins) {
            all.back().bytes += padding + bytes;
        } else {
            all.push_back({to, memory + end + padding, bytes});
        }
        return true;
    }

    // Notes a larger one, which the caller has queued. False if there are too many.
    bool add_queued(char * to, size_t bytes) {
        return queued.size() < MOST_RANGES && (queued.push_back({to, nullptr, bytes}), true);
    }

    bool overlaps(const char * to, size_t bytes) const {
        const auto meets = [&](const Range & range) { return to < range.to + range.bytes && range.to < to + bytes; };
        return std::any_of(all.begin(), all.end(), meets) || std::any_of(queued.begin(), queued.end(), meets);
    }

  private:
    char * const memory;
    std::vector<Range> all, queued;
};

} // namespace ssd::host
