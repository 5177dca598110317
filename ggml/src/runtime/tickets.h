// A stream's tickets: see graph::Resources. Any launch may use the first N_TICKET, and the path `batch` has the rest:
// one for each block, and two for its tokens, in lines of their own. It claims those before the launch before it has
// ended.

#pragma once

#include "runtime/chain.h"

namespace ssd {

constexpr int N_BATCH_TICKET = 256;
constexpr int CLAIMED_TICKET = N_TICKET + N_BATCH_TICKET, ENCODED_TICKET = CLAIMED_TICKET + 32;
constexpr int ALL_TICKETS = ENCODED_TICKET + 32;

} // namespace ssd
