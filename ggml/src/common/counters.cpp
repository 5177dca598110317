#include "common/counters.h"

#include "common/arithmetic.h"
#include "common/json.h"
#include "common/log.h"
#include "common/settings.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <map>
#include <mutex>
#include <sys/stat.h>
#include <unistd.h>

namespace ssd::counters {
namespace {

using Counts = std::map<std::string, int64_t>;

struct Totals {
    std::mutex mutex;
    std::map<std::string, Counts> paths{{"scan", {}}}, reasons{{"scan", {}}}; // by rule
    int64_t uncut_graphs = 0, scratch_bytes = 0;
};

Totals & totals() {
    static Totals & all = *new Totals;
    return all;
}

std::string by_rule(const std::map<std::string, Counts> & rules) {
    json::Members members;
    for (const auto & [rule, counts] : rules) {
        json::Members inner;
        for (const auto & [name, count] : counts) {
            inner.emplace_back(name, json::number(count));
        }
        members.emplace_back(rule, json::object(inner));
    }
    return json::object(members);
}

void save() {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    const std::string & path = settings().stats_file;
    const std::string text = json() + "\n";
    // It is cut to length last: on ext4, emptying a file can wait for the disk, which a token must not.
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    const bool written = file >= 0 && write(file, text.data(), text.size()) == ssize_t(text.size()) &&
                         (ftruncate(file, text.size()) == 0 || errno == EINVAL);
    if (file < 0 || close(file) != 0 || !written) {
        warn(format("cannot write GGML_SSD_STATS=%s: %s", path.c_str(), std::strerror(errno)));
    }
}

} // namespace

void taken(const std::string & rule, const std::string & path) {
    const std::lock_guard lock(totals().mutex);
    ++totals().paths[rule][path];
}

void declined(const std::string & rule, const std::string & reason) {
    const std::lock_guard lock(totals().mutex);
    ++totals().reasons[rule][reason];
}

void uncut_graph() {
    const std::lock_guard lock(totals().mutex);
    ++totals().uncut_graphs;
}

void scratch(int64_t bytes) {
    const std::lock_guard lock(totals().mutex);
    totals().scratch_bytes = greater(totals().scratch_bytes, bytes);
}

std::string json() {
    const std::lock_guard lock(totals().mutex);
    json::Members sums;
    for (const auto & [rule, counts] : totals().paths) {
        int64_t sum = 0;
        for (const auto & entry : counts) {
            sum += entry.second;
        }
        sums.emplace_back(rule, json::number(sum));
    }
    return json::object({{"taken", json::object(sums)},
                         {"declined", by_rule(totals().reasons)},
                         {"paths", by_rule(totals().paths)},
                         {"uncut_graphs", json::number(totals().uncut_graphs)},
                         {"scratch_bytes", json::number(totals().scratch_bytes)}});
}

void save_at_exit() {
    if (!settings().stats_file.empty()) {
        [[maybe_unused]] static const int registered = std::atexit(save);
    }
}

void save_early() {
    const std::string & path = settings().stats_file;
    if (struct stat status; !path.empty() && (stat(path.c_str(), &status) != 0 || S_ISREG(status.st_mode))) {
        save();
    }
}

} // namespace ssd::counters
