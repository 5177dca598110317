// Puts an executor behind each backend that a device makes from now on.

#pragma once

#include "host/abi.h"

namespace ssd::host {

// `abi` lives for good. Hooking a device again changes nothing.
void hook_device(const Abi & abi, Device device, bool is_cuda);

// test-backend-ops marks its reference backend through the CPU's registry. That backend goes back to stock.
void hook_reference_mark(const Abi & abi, Registry cpu);

} // namespace ssd::host
