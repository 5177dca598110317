#include "common/log.h"

#include <cstdio>
#include <mutex>
#include <unordered_set>

namespace ssd {

void warn(const std::string & line) {
    // Never destroyed, like the library's other singletons: a host may still compute while the process exits.
    static auto & said = *new std::unordered_set<std::string>;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (said.insert(line).second) {
        std::fprintf(stderr, "ggml-ssd: %s\n", line.c_str());
    }
}

} // namespace ssd
