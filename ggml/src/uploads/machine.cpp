#include "uploads/machine.h"

#include "uploads/memory.h"

#include <cinttypes>
#include <cstdio>
#include <fcntl.h>
#include <fstream>
#include <sched.h>
#include <sys/stat.h>
#include <thread>
#include <unistd.h>
#include <utility>

namespace ssd::uploads {
namespace {

// To open a device may act on it.
int open_if_regular(const std::string & path) {
    struct stat facts;
    return stat(path.c_str(), &facts) == 0 && S_ISREG(facts.st_mode) ? open(path.c_str(), O_RDONLY | O_CLOEXEC) : -1;
}

} // namespace

Memory present_memory() { return read_memory(""); }

int count_cpus() {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                               : int(std::thread::hardware_concurrency());
}

Mappings::Mappings() {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        Range range{};
        char writes = 0;
        if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %*c%c", &range.first, &range.end, &writes) == 3) {
            const size_t at_path = line.find('/');
            range.read_only_file = writes == '-' && at_path != std::string::npos ? line.substr(at_path) : "";
            ranges.push_back(std::move(range));
        }
    }
}

// Advice on a part of a mapping splits it.
std::string Mappings::file_at(const char * data, int64_t bytes) const {
    const Range * head = nullptr;
    uintptr_t at = uintptr_t(data);
    for (const Range & range : ranges) {
        if (range.first <= at && at < range.end && (!head || range.read_only_file == head->read_only_file)) {
            head = &range;
            if ((at = range.end) >= uintptr_t(data) + bytes) {
                return range.read_only_file;
            }
        }
    }
    return "";
}

WatchedFile::WatchedFile(const std::string & path) : descriptor(open_if_regular(path)) { has_changed(); }

WatchedFile::~WatchedFile() {
    if (is_open()) {
        close(descriptor);
    }
}

// A writer can set the time of the contents back, but not that of the inode.
bool WatchedFile::has_changed() {
    struct stat facts{};
    const bool has_failed = fstat(descriptor, &facts) != 0;
    const decltype(stamp) now{facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec, facts.st_ctim.tv_sec,
                              facts.st_ctim.tv_nsec};
    return std::exchange(stamp, now) != now || has_failed;
}

} // namespace ssd::uploads
