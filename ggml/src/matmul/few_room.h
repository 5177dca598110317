// How much of an SM's shared memory a block of the path `few` takes. Pure.

#pragma once

#include "runtime/card.h"

#include <cstdint>

namespace ssd::matmul::few {

constexpr int MARGIN_BYTES = 256; // a whole unit of allocation

// Of an SM's shared memory, less what it reserves for each block.
inline int half_of(const Card & card) { return (int(card.shared_bytes) - 1024) / 2; }

// With 200 KB, a block takes just under half, so that the next launch's can fetch its weights beside it. Half of less
// would hold too few stages.
inline bool shares_sms(const Card & card) { return card.has_dependent_launch() && card.shared_bytes >= 200 << 10; }
inline int room_of(const Card & card) {
    return shares_sms(card) ? half_of(card) - MARGIN_BYTES : int(card.shared_bytes);
}

// With which an SM cannot hold two of a launch's blocks.
inline int lone_bytes_of(const Card & card) { return half_of(card) + MARGIN_BYTES; }

} // namespace ssd::matmul::few
