// Environment variables. Those of the core are here, and each op reads its own. docs/running.md describes them.

#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace ssd {

struct Settings {
    bool enabled;
    bool log;
    bool greets;
    bool starts_early;       // a graph's head, before the rules have read the rest
    bool host_forks_streams; // before a decode's attention, to join them at a node that a take may remove
    std::string stats_file;
    std::string explained_card;
};

// Read once.
const Settings & settings();

// Empty if it is not set.
std::string variable(const char * name);

// These name a bad value in a warning, and give the default, which is the first choice. Under GGML_SSD_RULES=on, a
// default of "auto" gives way to the choice "on" or "1", where there is one.
std::string_view read_choice(const char * name, std::initializer_list<std::string_view> choices);
int read_count(const char * name, int fallback, const char * unit);

} // namespace ssd
