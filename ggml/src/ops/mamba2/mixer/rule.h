// What the rule for a prompt's mixer shares with that for short ones.

#pragma once

namespace ssd::mixer {

// Neither GGML_SSD_MIXER nor GGML_SSD_SCAN turns mixers off.
bool is_on();

} // namespace ssd::mixer
