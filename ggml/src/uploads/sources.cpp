#include "uploads/sources.h"

#include "runtime/counters.h"
#include "runtime/log.h"
#include "uploads/options.h"

#include <algorithm>
#include <optional>

namespace ssd::uploads {
namespace {

constexpr std::chrono::seconds CHOICE_LASTS{1}; // it takes a dozen files to make one

} // namespace

void Sources::add(const void * buffer, const char * data, int64_t bytes) {
    sources.emplace(buffer, Source{data, bytes});
}

void Sources::remove(const void * buffer) {
    if (const auto found = sources.find(buffer); found != sources.end()) {
        quiesce();
        unpin(found->second);
        sources.erase(found);
        choose_again = {};
        was_refused = was_refused && !sources.empty();
    }
}

Source * Sources::holding(const char * data, int64_t bytes) {
    for (auto & [buffer, source] : sources) {
        if (uintptr_t(source.data) <= uintptr_t(data) &&
            uintptr_t(data + bytes) <= uintptr_t(source.data + source.bytes)) {
            return &source;
        }
    }
    return nullptr;
}

// This waits for the first upload, so that a process that makes none pays nothing.
void Sources::examine(int ordinal) {
    std::optional<Mappings> mappings;
    std::map<std::string, std::shared_ptr<WatchedFile>> files;
    for (auto & [buffer, source] : sources) {
        if (source.is_examined) {
            continue;
        }
        const std::string path = (mappings ? *mappings : mappings.emplace()).file_at(source.data, source.bytes);
        std::shared_ptr<WatchedFile> & file = files[path];
        file = file ? file : std::make_shared<WatchedFile>(path);
        source.file = file->is_open() ? file : nullptr;
        source.came_pinned = bus::is_pinned(ordinal, source.data);
        source.is_examined = true;
        choose_again = {};
    }
}

bool Sources::is_any_pinned() const {
    return std::any_of(sources.begin(), sources.end(), [](const auto & each) { return each.second.pin != nullptr; });
}

Method Sources::choose() {
    int64_t mapped_bytes = 0;
    for (const auto & [buffer, source] : sources) {
        mapped_bytes += source.file ? source.bytes : 0;
    }
    const Method method = method_for(mapped_bytes, present_memory(), is_any_pinned());
    if (settings().log && mapped_bytes > 0 && method != Method::PIN) {
        warn(method == Method::HOST ? "the weights on the CPU are larger than memory, so the host uploads them"
                                    : "there is too little memory to pin the weights on the CPU, so they are staged");
    }
    return method == Method::PIN && was_refused ? Method::STAGE : options().allowed(method);
}

void Sources::review(int ordinal, int64_t allowance, int64_t lent_bytes) {
    examine(ordinal);
    if (const auto now = std::chrono::steady_clock::now(); now >= choose_again) {
        chosen = choose();
        choose_again = now + CHOICE_LASTS;
    }
    for (auto & [buffer, source] : sources) {
        if (chosen == Method::PIN && source.file && !source.is_pinned() && source.bytes <= allowance &&
            repays_pinning(source.moved_bytes, source.bytes)) {
            allowance -= source.bytes;
            pin(source, ordinal, lent_bytes);
        }
    }
    if (chosen != Method::PIN && is_any_pinned()) {
        unpin_all();
    }
}

// After a refusal the others are unpinned too. The system may be at a limit that the host's own pinning would meet
// next.
void Sources::pin(Source & source, int ordinal, int64_t lent_bytes) try {
    source.moved_bytes = 0;
    if (!card_can_map(source.bytes, bus::free_bytes(ordinal) + lent_bytes)) {
        if (settings().log) {
            warn("the card is too full to map the weights on the CPU, so they are staged");
        }
        return;
    }
    const counters::UploadTimer timer("registering_us");
    source.pin = bus::pin_read_only(ordinal, source.data, source.bytes);
    counters::uploads("registered_bytes", source.bytes);
} catch (const std::exception & error) {
    warn("%s, so the weights on the CPU are staged", error.what());
    was_refused = true;
    chosen = Method::STAGE;
}

void Sources::unpin(Source & source) noexcept {
    if (source.pin) {
        source.pin.reset();
        counters::uploads("unregistered_bytes", source.bytes);
    }
}

void Sources::unpin_all() {
    quiesce();
    for (auto & [buffer, source] : sources) {
        unpin(source);
    }
}

void Sources::check_file(Source & source) {
    if (source.file && source.file->has_changed()) {
        unpin_all();
    }
}

} // namespace ssd::uploads
