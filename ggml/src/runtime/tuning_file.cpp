#include "runtime/tuning_file.h"

#include "runtime/log.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iterator>
#include <sstream>

namespace ssd {
namespace {

using Words = std::vector<std::string>;

Words words_of(const std::string & text) {
    std::istringstream stream(text);
    return {std::istream_iterator<std::string>(stream), {}};
}

bool read_size(const std::string & word, int64_t & size) {
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), size);
    return error == std::errc() && end == word.data() + word.size() && size >= 0;
}

// The least size, perhaps the most, and perhaps an engine.
std::optional<Finding::Run> run_of(const Words & words) {
    Finding::Run run;
    if (words.empty() || !read_size(words[0], run.least)) {
        return std::nullopt;
    }
    size_t next = 1;
    if (int64_t most; next < words.size() && read_size(words[next], most)) {
        run.most = most;
        ++next;
    }
    if (next < words.size()) {
        run.engine = words[next++];
    }
    return next == words.size() ? std::optional(run) : std::nullopt;
}

// After the key comes "wrong", or runs with commas between them.
std::optional<Finding> finding_of(const std::string & key, const std::string & text, IsKnown is_known) {
    const Words words = words_of(text);
    if (words.empty() || !is_known(key, "")) {
        return std::nullopt;
    }
    Finding found;
    found.is_wrong = words == Words{"wrong"};
    std::istringstream parts(text);
    for (std::string part; !found.is_wrong && std::getline(parts, part, ',');) {
        const std::optional<Finding::Run> run = run_of(words_of(part));
        if (!run || !is_known(key, run->engine)) {
            return std::nullopt;
        }
        if (run->least > 0) {
            found.runs.push_back(*run);
        }
    }
    return found;
}

// 0 after a warning, if this is no record's first line.
int version_of(std::string header, const std::string & path) {
    if (header.find('\0') != header.npos) {
        warn("%s is not UTF-8 text, so it is ignored: if it is UTF-16, save it as UTF-8", path.c_str());
        return 0;
    }
    header.erase(0, header.rfind("\xEF\xBB\xBF", 0) == 0 ? 3 : 0); // the byte order mark of Windows' editors
    for (int version = 1; version <= TuningFile::NEWEST_VERSION; ++version) {
        if (words_of(header) == Words{"ggml-ssd-tune", std::to_string(version)}) {
            return version;
        }
    }
    warn("%s does not start with \"ggml-ssd-tune\" and a version up to %d; ignoring it", path.c_str(),
         TuningFile::NEWEST_VERSION);
    return 0;
}

} // namespace

const Finding::Run * Finding::run_at(int64_t size) const {
    const auto found =
        std::find_if(runs.begin(), runs.end(), [&](const Run & run) { return size >= run.least && size <= run.most; });
    return found == runs.end() ? nullptr : &*found;
}

int64_t Finding::least() const {
    const auto first =
        std::min_element(runs.begin(), runs.end(), [](const Run & a, const Run & b) { return a.least < b.least; });
    return first == runs.end() ? 0 : first->least;
}

std::optional<TuningFile> read_tuning_file(const std::string & path, IsKnown is_known) {
    std::ifstream lines(path);
    std::string line;
    TuningFile file{std::getline(lines, line) ? version_of(line, path) : 0, {}, {}};
    if (!file.version) {
        return std::nullopt;
    }
    const bool has_only_types = file.version == 1;
    for (int number = 2; std::getline(lines, line); ++number) {
        const Words words = words_of(line);
        if (words.empty() || words[0][0] == '#') {
            continue;
        }
        const std::string key = (has_only_types ? "projection:" : "") + words[0];
        if (key == "passed") {
            file.passed.insert(words.begin() + 1, words.end());
        } else if (const auto found = finding_of(key, line.substr(line.find(words[0]) + words[0].size()), is_known)) {
            file.findings[key] = *found;
        } else {
            warn("line %d of %s is not %s; ignoring it", number, path.c_str(),
                 has_only_types ? "a weight type and a number of tokens" : "a rule with its sizes and engines");
        }
    }
    return file;
}

} // namespace ssd
