// Gathers the small inputs that the host's scheduler copies one by one, and sends them together before their graph.

#pragma once

#include "host/abi.h"

namespace ssd::host {

bool stages_inputs(); // the setting

// For each backend of a GPU, after its other hooks. Where it cannot be done, this warns, and the host makes all copies
// from then on. `abi` lives for good.
void hook_inputs_of_backend(const Abi & abi, Device device, Backend backend) noexcept;

} // namespace ssd::host
