// Checks of the values that a caller gives.

#pragma once

#include "runtime/error.h"

#include <cstdarg>
#include <cstdio>

namespace ssd {

constexpr int LARGEST_SIZE = 1 << 30; // leaves room to round up in 32 bits

// Throws an Error that is INVALID. The message is formatted only then.
[[gnu::format(printf, 2, 3)]] inline void reject_if(bool is_wrong, const char * pattern, ...) {
    if (is_wrong) {
        char text[1024];
        va_list arguments;
        va_start(arguments, pattern);
        std::vsnprintf(text, sizeof text, pattern, arguments);
        va_end(arguments);
        throw Error(GGML_SSD_INVALID, text);
    }
}

inline void require_range(const char * name, int64_t value, int64_t least, int64_t most = LARGEST_SIZE) {
    reject_if(value < least || value > most, "%s: %lld is outside %lld to %lld", name, (long long)value,
              (long long)least, (long long)most);
}

} // namespace ssd
