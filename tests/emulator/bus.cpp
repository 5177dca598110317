// uploads/bus.h for the emulated card. A stream does nothing until something waits for it, and pinning keeps the bytes
// that were there at the time, so a missing wait or a stale registration gives wrong results. What CUDA would refuse,
// or what would corrupt memory, aborts.
//
// GGML_SSD_MACHINE is a folder that stands for /, with /proc and /sys. GGML_SSD_FAULT may have:
//
//     no-pinning, no-ring, no-window   that memory is refused
//     bus-N                            the Nth copy fails

#include "uploads/bus.h"

#include "bus.h"
#include "emulator.h"
#include "runtime/error.h"
#include "runtime/settings.h"
#include "uploads/machine.h"
#include "uploads/memory.h"

#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

namespace emulator {
namespace {

std::recursive_mutex mutex;
int64_t claimed_bytes;

struct Region {
    int64_t bytes;
    const char * pages; // that the card reads
    int n_queued = 0;   // copies from or to it
};

std::map<const char *, Region> regions; // pinned or on the card

void insist(bool holds, const char * otherwise) {
    if (!holds) {
        std::fprintf(stderr, "the emulated bus: %s\n", otherwise);
        std::abort();
    }
}

std::pair<const char * const, Region> * region_of(const void * data, int64_t bytes = 1) {
    const char * const at = static_cast<const char *>(data);
    auto found = regions.upper_bound(at);
    if (found == regions.begin() || (--found, at >= found->first + found->second.bytes)) {
        return nullptr;
    }
    insist(at + bytes <= found->first + found->second.bytes, "a copy goes past the end of its region");
    return &*found;
}

ssd::uploads::bus::Owned add_region(const void * data, int64_t bytes, char * pages, int64_t card_bytes) {
    const std::lock_guard lock(mutex);
    insist(!region_of(data), "memory is pinned twice");
    regions[static_cast<const char *>(data)] = {bytes, pages};
    return {const_cast<void *>(data), [=](void *) {
                const std::lock_guard lock(mutex);
                insist(region_of(data)->second.n_queued == 0, "memory is released before a copy has ended");
                regions.erase(static_cast<const char *>(data));
                claim_card_bytes(-card_bytes);
                delete[] pages;
            }};
}

struct Stream : std::enable_shared_from_this<Stream> {
    std::deque<std::function<void()>> queued;
    size_t n_done = 0;

    size_t end() const { return n_done + queued.size(); }

    void run_until(size_t position) {
        for (; n_done < position; ++n_done, queued.pop_front()) {
            queued.front()();
        }
    }
};

struct Event {
    std::weak_ptr<Stream> stream;
    size_t position;

    void finish() const {
        if (const auto alive = stream.lock()) {
            alive->run_until(position);
        }
    }
};

void refuse_on(const std::string & fault) {
    if (has_fault(fault)) {
        throw ssd::Error(GGML_SSD_FAILED, "a planted fault");
    }
}

} // namespace

int64_t free_card_bytes() {
    static const int64_t total = int64_t(ssd::read_count("GGML_SSD_CARD_MIB", 8192, "MiB")) << 20;
    const std::lock_guard lock(mutex);
    return total - claimed_bytes;
}

bool claim_card_bytes(int64_t bytes) {
    const std::lock_guard lock(mutex);
    const bool fits = bytes <= free_card_bytes();
    claimed_bytes += fits ? bytes : 0;
    return fits;
}

void copy_over_bus(void * to, const void * from, int64_t bytes) {
    const std::lock_guard lock(mutex);
    const auto * const region = region_of(from, bytes);
    std::memcpy(to, region ? region->second.pages + (static_cast<const char *>(from) - region->first) : from, bytes);
}

} // namespace emulator

namespace ssd::uploads {

Memory present_memory() { return read_memory(variable("GGML_SSD_MACHINE")); }

namespace bus {

using namespace emulator;

int current_ordinal() { return 0; }
void make_current(int) {}
int64_t free_bytes(int) { return free_card_bytes(); }

Owned card_memory(int, int64_t bytes) {
    refuse_on("no-window");
    require(claim_card_bytes(bytes), "the card is full");
    char * const memory = new char[bytes];
    return add_region(memory, bytes, memory, bytes);
}

Owned pinned_memory(int, int64_t bytes) {
    refuse_on("no-ring");
    char * const memory = new char[bytes];
    return add_region(memory, bytes, memory, 0);
}

Owned pin_read_only(int, const void * data, int64_t bytes) {
    refuse_on("no-pinning");
    return add_region(data, bytes, static_cast<char *>(std::memcpy(new char[bytes], data, bytes)), 0);
}

bool is_pinned(int, const void * data) {
    const std::lock_guard lock(mutex);
    return region_of(data) != nullptr;
}

Owned new_stream(int) { return std::make_shared<Stream>(); }
Owned new_event(int) { return std::make_shared<Event>(); }

void copy(void * to, const void * from, int64_t bytes, void * stream) {
    static std::atomic<int> n_copy;
    refuse_on("bus-" + std::to_string(++n_copy));
    const std::lock_guard lock(mutex);
    insist(region_of(from), "a copy would have to wait, as its source is not pinned");
    const auto count = [=](int change) {
        for (auto * region : {region_of(from, bytes), region_of(to, bytes)}) {
            if (region) {
                region->second.n_queued += change;
            }
        }
    };
    count(1);
    static_cast<Stream *>(stream)->queued.push_back([=] {
        copy_over_bus(to, from, bytes);
        count(-1);
    });
}

void record(void * event, void * stream) {
    const std::lock_guard lock(mutex);
    Stream & own = *static_cast<Stream *>(stream);
    *static_cast<Event *>(event) = {own.weak_from_this(), own.end()};
}

void follow(void * event, void * stream) {
    const std::lock_guard lock(mutex);
    static_cast<Stream *>(stream)->queued.push_back([then = *static_cast<Event *>(event)] { then.finish(); });
}

void finish_event(void * event) {
    const std::lock_guard lock(mutex);
    static_cast<Event *>(event)->finish();
}

void finish_stream(void * stream) {
    const std::lock_guard lock(mutex);
    static_cast<Stream *>(stream)->run_until(static_cast<Stream *>(stream)->end());
}

} // namespace bus
} // namespace ssd::uploads
