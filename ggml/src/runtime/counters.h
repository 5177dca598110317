// What the backend has taken and declined in this process.

#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace ssd::counters {

struct Totals {
    using ByRule = std::map<std::string, std::map<std::string, int64_t>>;

    ByRule paths{{"scan", {}}}, reasons{{"scan", {}}};
    std::map<std::string, int64_t> uploads, inputs; // each is left out while it is empty
    int64_t uncut_graphs = 0, scratch_bytes = 0;

    // Adds what has been counted between two readings.
    void add(const Totals & later, const Totals & earlier);

    std::string json() const;
    // Reads what json() writes, and nothing else.
    static std::optional<Totals> from_json(const std::string & text);
};

void taken(const std::string & rule, const std::string & path);
void declined(const std::string & rule, const std::string & reason);
void uncut_graph();
void scratch(int64_t bytes);
void uploads(const char * name, int64_t amount) noexcept;
void inputs(const char * name, int64_t amount) noexcept;

// Adds the microseconds of its life to a counter of uploads.
struct UploadTimer {
    explicit UploadTimer(const char * name) : name(name) {}
    ~UploadTimer() { uploads(name, (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1)); }

    const char * const name;
    const std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
};

Totals read();

} // namespace ssd::counters
