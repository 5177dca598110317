// Just enough to write JSON: each function returns the text of one value.

#pragma once

#include "common/error.h"

#include <string>
#include <utility>
#include <vector>

namespace ssd::json {

using Members = std::vector<std::pair<std::string, std::string>>;

inline std::string string(const std::string & text) {
    std::string out = "\"";
    for (const unsigned char c : text) {
        out += c == '"' || c == '\\' || c < ' ' || c > '~' ? format("\\u%04x", c) : std::string(1, char(c));
    }
    return out + '"';
}

inline std::string string_or_null(const std::string & text) { return text.empty() ? "null" : string(text); }
inline std::string number(long long value) { return std::to_string(value); }
inline std::string boolean(bool value) { return value ? "true" : "false"; }

inline std::string joined(const std::vector<std::string> & items) {
    std::string out;
    for (const std::string & item : items) {
        out += (out.empty() ? "" : ", ") + item;
    }
    return out;
}

inline std::string array(const std::vector<std::string> & values) { return "[" + joined(values) + "]"; }

inline std::string object(const Members & members) {
    std::vector<std::string> items;
    for (const auto & [name, value] : members) {
        items.push_back(string(name) + ": " + value);
    }
    return "{" + joined(items) + "}";
}

} // namespace ssd::json
