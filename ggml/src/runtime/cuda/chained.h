// The launch of a link in a chain.

#pragma once

#include "runtime/chain.h"
#include "runtime/cuda/launching.h"

namespace ssd::cuda {

// The link may add blocks along x.
inline Grid chained(const Link & link, dim3 blocks, int n_thread, int shared_bytes, void * stream) {
    blocks.x = greater(int(blocks.x), link.least_blocks);
    Grid grid{blocks, n_thread, greater(shared_bytes, link.least_shared_bytes), static_cast<cudaStream_t>(stream),
              link.dependent_launch};
    grid.shares_sms = link.dependent_launch;
    return grid;
}

} // namespace ssd::cuda
