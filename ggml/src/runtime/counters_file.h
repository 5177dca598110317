// GGML_SSD_STATS. A regular file holds the sum over the processes that are using it together. One that holds
// anything but counters is left as it is.
// Anything else, such as a pipe or this process's own stderr, gets one line at exit.

#pragma once

namespace ssd::counters {

// Clears what an earlier run has left, and has the counters saved at exit.
void open_file();

// Also saves them now, for hosts that end by a signal.
void save_early();

} // namespace ssd::counters
