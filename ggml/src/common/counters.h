// What the backend has taken and declined in this process.

#pragma once

#include <cstdint>
#include <string>

namespace ssd::counters {

void taken(const std::string & rule, const std::string & path);
void declined(const std::string & rule, const std::string & reason);
void uncut_graph();
void scratch(int64_t bytes);

std::string json();

// From now on, GGML_SSD_STATS is written at exit.
void save_at_exit();

// Also writes it now, for hosts that end by a signal. A pipe or a terminal gets the counters only at exit.
void save_early();

} // namespace ssd::counters
