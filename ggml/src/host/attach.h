// Attaches the library to the ggml that loads it.

#pragma once

#include <string>

namespace ssd::host {

// The "host" member of ggml_ssd_describe().
std::string describe();

} // namespace ssd::host
