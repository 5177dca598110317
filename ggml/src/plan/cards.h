// Compute capabilities, as ggml_ssd_device gives them.

#pragma once

namespace ssd {

constexpr int TURING = 75, AMPERE = 80, ADA = 89, HOPPER = 90;

} // namespace ssd
