#include "common/counters.h"

#include "common/arithmetic.h"
#include "common/json.h"
#include "common/log.h"
#include "common/settings.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sys/stat.h>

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
    std::FILE * file = std::fopen(path.c_str(), "we");
    const bool written = file && std::fputs(text.c_str(), file) >= 0;
    if (!file || std::fclose(file) != 0 || !written) {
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
