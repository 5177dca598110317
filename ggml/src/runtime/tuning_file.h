// One file of `ggml-ssd tune`'s findings. docs/internals/formats.md gives its format.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace ssd {

// Where a rule beats the host. Each rule has its own measure of size.
struct Finding {
    struct Run {
        int64_t least = 0, most = INT64_MAX;
        std::string engine; // a value of the rule's setting; empty where the plan chooses
    };

    std::vector<Run> runs;
    bool is_wrong = false;

    const Run * run_at(int64_t size) const; // or NULL
    bool covers(int64_t size) const { return run_at(size); }
    int64_t least() const; // 0 where it never gains
};

// A key is a rule, or a rule and one of its cases, as in "projection:q4_K".
using Findings = std::map<std::string, Finding, std::less<>>;

inline std::string rule_of_key(const std::string & key) { return key.substr(0, key.find(':')); }

// Whether there is such a key, and its rule has that engine, if one is named.
using IsKnown = bool (*)(const std::string & key, const std::string & engine);

struct TuningFile {
    static constexpr int NEWEST_VERSION = 3;

    int version;
    Findings findings;
    std::set<std::string> passed; // rules that had been found wrong, and were then checked again
};

// Nothing if there is no such file. A warning names any other that cannot be read, and each line that is skipped.
std::optional<TuningFile> read_tuning_file(const std::string & path, IsKnown is_known);

} // namespace ssd
