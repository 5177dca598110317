// Hands the host's copies of offloaded weights to uploads/. Where that cannot be done, these warn and change nothing.

#pragma once

#include "host/abi.h"

namespace ssd::host {

// For a GPU, once. `abi` lives for good.
void hook_uploads_of_device(const Abi & abi, Device device) noexcept;

// For each backend of such a device, after its executor is installed.
void hook_uploads_of_backend(Device device, Backend backend) noexcept;

} // namespace ssd::host
