#include "uploads/memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>

namespace ssd::uploads {
namespace {

// The number after `key` at the start of a line, or with no key the file's first word if it is one.
std::optional<int64_t> number_in(const std::string & path, const std::string & key = "") {
    std::ifstream file(path);
    for (std::string line, word; std::getline(file, line);) {
        std::istringstream words(line);
        if (int64_t number = 0; (key.empty() || (words >> word && word == key)) && words >> number && number >= 0) {
            return number;
        }
    }
    return std::nullopt;
}

// The files of one version of cgroups.
struct Hierarchy {
    const char *mount, *limits[2], *usage, *page_cache[2];
};

constexpr Hierarchy VERSION_1{"/sys/fs/cgroup/memory",
                              {"/memory.limit_in_bytes", "/memory.memsw.limit_in_bytes"},
                              "/memory.usage_in_bytes",
                              {"total_active_file", "total_inactive_file"}};
constexpr Hierarchy VERSION_2{
    "/sys/fs/cgroup", {"/memory.max", "/memory.high"}, "/memory.current", {"active_file", "inactive_file"}};

void apply_limit(Memory & memory, const std::string & folder, const Hierarchy & names) {
    int64_t limit = INT64_MAX;
    for (const char * name : names.limits) {
        limit = std::min(limit, number_in(folder + name).value_or(INT64_MAX));
    }
    if (limit == INT64_MAX) {
        return;
    }
    int64_t used = number_in(folder + names.usage).value_or(0);
    for (const char * key : names.page_cache) {
        used -= std::min(used, number_in(folder + "/memory.stat", key).value_or(0));
    }
    memory = {std::min(memory.total, limit), std::clamp<int64_t>(limit - used, 0, memory.available)};
}

} // namespace

Memory read_memory(const std::string & root) {
    const auto of_machine = [&](const char * key, int64_t otherwise) {
        const std::optional<int64_t> kib = number_in(root + "/proc/meminfo", key);
        return kib && *kib < INT64_MAX / 1024 ? *kib * 1024 : otherwise;
    };
    Memory memory{of_machine("MemTotal:", INT64_MAX), of_machine("MemAvailable:", 0)};

    // Any group above ours may set the limit. In a container, ours is often the root of the mount, whatever its path.
    std::ifstream groups(root + "/proc/self/cgroup");
    for (std::string id, controllers, path;
         std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
        if (controllers.empty() || ("," + controllers + ",").find(",memory,") != std::string::npos) {
            const Hierarchy & names = controllers.empty() ? VERSION_2 : VERSION_1;
            for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
                path.resize(end);
                apply_limit(memory, root + names.mount + path, names);
            }
        }
    }
    return memory;
}

} // namespace ssd::uploads
