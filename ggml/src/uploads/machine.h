// What uploads ask of the machine that they run on.

#pragma once

#include "uploads/policy.h"

#include <array>
#include <string>
#include <vector>

namespace ssd::uploads {

Memory present_memory();

// That this thread may run on.
int count_cpus();

// This process's memory, as it was when the object was made.
class Mappings {
  public:
    Mappings();

    // The file that all these bytes are a read-only mapping of, or nothing.
    std::string file_at(const char * data, int64_t bytes) const;

  private:
    struct Range {
        uintptr_t first, end;
        std::string read_only_file;
    };

    std::vector<Range> ranges;
};

// It is held open, so it is followed under any later name.
class WatchedFile {
  public:
    explicit WatchedFile(const std::string & path);
    WatchedFile(const WatchedFile &) = delete;
    ~WatchedFile();

    bool is_open() const { return descriptor >= 0; }

    // Since this was last asked.
    bool has_changed();

  private:
    const int descriptor;
    std::array<int64_t, 5> stamp{};
};

} // namespace ssd::uploads
