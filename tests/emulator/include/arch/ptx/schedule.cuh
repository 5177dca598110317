#pragma once

namespace ssd::ptx {

inline void scheduling_fence() {}

} // namespace ssd::ptx
