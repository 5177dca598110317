#include "runtime/tuning.h"

#include "runtime/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <dirent.h>
#include <memory>
#include <mutex>
#include <sstream>
#include <sys/stat.h>
#include <tuple>

namespace ssd {
namespace {

std::string in_file_name(std::string text) {
    std::replace_if(text.begin(), text.end(), [](unsigned char c) { return !std::isalnum(c); }, '-');
    return text;
}

std::string folder() {
    const std::string cache = variable("XDG_CACHE_HOME");
    return (cache.empty() ? variable("HOME") + "/.cache" : cache) + "/ggml-ssd/tune/";
}

// The parts of a file's name, CARD.LIBRARY.smCODE.HOST.txt.
struct Name {
    std::string card, library;
    int code;
    std::string host;

    std::string text() const { return card + "." + library + ".sm" + std::to_string(code) + "." + host + ".txt"; }

    static std::optional<Name> of(const std::string & text) {
        Name name{};
        std::istringstream parts(text);
        std::getline(std::getline(parts, name.card, '.'), name.library, '.').ignore(2) >> name.code;
        std::getline(parts.ignore(1), name.host, '.');
        return name.text() == text ? std::optional(name) : std::nullopt;
    }
};

// Between two versions as file names have them, such as "0-9-7" and perhaps a commit. Commits have no order.
int distance(const std::string & a, const std::string & b) {
    const auto number = [](const std::string & version) {
        unsigned first = 0, second = 0, third = 0;
        std::sscanf(version.c_str(), "%3u-%3u-%3u", &first, &second, &third);
        return int((first % 1000 * 1000 + second % 1000) * 1000 + third % 1000);
    };
    return a == b ? 0 : 1 + std::abs(number(a) - number(b));
}

struct Candidate {
    std::string path;
    Origin origin;
    bool gives_sizes;
    std::tuple<int, int, int, double> remoteness; // of the library, its code and the host; and the newer file first
};

// The nearest first. Code for another generation of cards has other kernels, so nothing that was found of it holds.
std::vector<Candidate> candidates(const Name & own, const Card & card) {
    std::vector<Candidate> found;
    const std::unique_ptr<DIR, int (*)(DIR *)> listing(opendir(folder().c_str()), closedir);
    while (const dirent * entry = listing ? readdir(listing.get()) : nullptr) {
        const std::optional<Name> name = Name::of(entry->d_name);
        const std::string path = folder() + entry->d_name;
        struct stat status;
        if (!name || name->card != own.card || name->code / 10 != own.code / 10 || stat(path.c_str(), &status) != 0 ||
            !S_ISREG(status.st_mode)) {
            continue;
        }
        const bool is_own_build = name->library == own.library && name->code == own.code;
        const Origin origin = !is_own_build            ? Origin::OTHER_BUILD
                              : name->host != own.host ? Origin::OTHER_HOST
                                                       : Origin::THESE_LIBRARIES;
        const double written = double(status.st_mtim.tv_sec) + 1e-9 * double(status.st_mtim.tv_nsec);
        // Built-in costs were measured with this build's kernels, so they come before another build's sizes.
        found.push_back({path,
                         origin,
                         is_own_build || !card.has_built_in_costs(),
                         {distance(name->library, own.library), std::abs(name->code - own.code),
                          distance(name->host, own.host), -written}});
    }
    std::sort(found.begin(), found.end(), [](const Candidate & a, const Candidate & b) {
        return std::tie(a.remoteness, a.path) < std::tie(b.remoteness, b.path);
    });
    found.push_back({folder() + own.card + ".txt", Origin::OTHER_BUILD, true, {}}); // version 1 names only the card
    return found;
}

// A key's sizes come from the nearest file that has it. But any file's "wrong" holds, unless a nearer one has passed
// that rule since.
TuningRecord merge(const std::vector<Candidate> & nearest_first, IsKnown is_known) {
    TuningRecord record;
    std::set<std::string> passed, measured;
    for (const Candidate & each : nearest_first) {
        const std::optional<TuningFile> file = read_tuning_file(each.path, is_known);
        if (!file) {
            continue;
        }
        const Origin origin = file->version < TuningFile::NEWEST_VERSION ? Origin::OTHER_BUILD : each.origin;
        record.knows_this_build |= origin != Origin::OTHER_BUILD;
        bool is_used = false;
        for (const auto & [key, finding] : file->findings) {
            const std::string rule = rule_of_key(key);
            const auto nearer = record.findings.find(key);
            const bool is_new = nearer == record.findings.end();
            if (finding.is_wrong ? !passed.count(rule) && (is_new || !nearer->second.is_wrong)
                                 : is_new && each.gives_sizes) {
                record.findings[key] = finding;
                is_used = true;
                if (measured.insert(rule).second || finding.is_wrong) {
                    record.origin = std::max(record.origin, origin);
                }
            }
        }
        passed.insert(file->passed.begin(), file->passed.end());
        if (is_used) {
            record.files.push_back(each.path);
        }
    }
    return record;
}

} // namespace

const char * outdated_by(const TuningRecord & record) {
    return record.origin == Origin::OTHER_BUILD  ? "ggml-ssd"
           : record.origin == Origin::OTHER_HOST ? "llama.cpp"
                                                 : nullptr;
}

const TuningRecord & tuning_record(const Tuned & tuned, IsKnown is_known) {
    static auto & known = *new std::map<std::string, TuningRecord>;
    static std::mutex mutex;
    const Name own{in_file_name(tuned.card), in_file_name(tuned.library), tuned.facts.compute_capability,
                   in_file_name(tuned.host)};
    const std::lock_guard lock(mutex);
    if (!known.count(own.text())) {
        known.emplace(own.text(), merge(candidates(own, tuned.facts), is_known));
    }
    return known[own.text()];
}

} // namespace ssd
