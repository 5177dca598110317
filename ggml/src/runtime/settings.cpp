#include "runtime/settings.h"

#include "runtime/log.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

namespace ssd {
namespace {

void reject(const char * name, std::string value, const std::string & expected, const std::string & fallback) {
    std::replace_if(value.begin(), value.end(), [](unsigned char c) { return c < ' '; }, '?');
    warn("%s=%.80s is not %s; using %s", name, value.c_str(), expected.c_str(), fallback.c_str());
}

using Choices = std::initializer_list<std::string_view>;

std::string_view choose(const char * name, Choices choices, std::string_view fallback) {
    const std::string value = variable(name);
    std::string expected;
    for (const std::string_view candidate : choices) {
        if (value == candidate) {
            return candidate;
        }
        expected += (expected.empty() ? "one of " : ", ") + std::string(candidate);
    }
    if (!value.empty()) {
        reject(name, value, expected, std::string(fallback));
    }
    return fallback;
}

std::string_view default_of(Choices choices) {
    static const bool is_all_on = choose("GGML_SSD_RULES", {"auto", "on"}, "auto") == "on";
    const auto on = std::find_if(choices.begin(), choices.end(), [](auto each) { return each == "on" || each == "1"; });
    return is_all_on && *choices.begin() == "auto" && on != choices.end() ? *on : *choices.begin();
}

} // namespace

std::string variable(const char * name) {
    const char * value = std::getenv(name);
    return value ? value : "";
}

std::string_view read_choice(const char * name, Choices choices) { return choose(name, choices, default_of(choices)); }

int read_count(const char * name, int fallback, const char * unit) {
    const std::string value = variable(name);
    int parsed = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), parsed);
    if (error == std::errc() && end == value.data() + value.size() && parsed >= 0) {
        return parsed;
    }
    if (!value.empty()) {
        reject(name, value, std::string("a whole number of ") + unit, std::to_string(fallback));
    }
    return fallback;
}

const Settings & settings() {
    static const Settings & read = *new auto([] {
        const bool enabled = read_choice("GGML_SSD", {"1", "0"}) == "1";
        const std::string_view log = read_choice("GGML_SSD_LOG", {"0", "1", "quiet"});
        return Settings{enabled,
                        log == "1",
                        log != "quiet",
                        read_choice("GGML_SSD_EARLY_START", {"1", "0"}) == "1",
                        std::atoi(variable("GGML_CUDA_GRAPH_OPT").c_str()) == 1,
                        variable("GGML_SSD_STATS"),
                        variable("GGML_SSD_EXPLAIN")};
    }());
    return read;
}

} // namespace ssd
