// The order of a thread's instructions.

#pragma once

namespace ssd::ptx {

// ptxas moves no instruction across this. It signals an event that only a profiler counts.
__device__ __forceinline__ void scheduling_fence() { asm volatile("pmevent 1;"); }

} // namespace ssd::ptx
