// Messages to the user: one line each, on stderr, and never the same line twice.

#pragma once

#include <string>

namespace ssd {

void warn(const std::string & line);

} // namespace ssd
