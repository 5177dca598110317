#pragma once

#include "barriers.h"
#include "cuda_runtime.h"

namespace ssd::ptx {

inline uint32_t load_word(const void * from, bool wanted) {
    emulator::expect(!wanted || uintptr_t(from) % 4 == 0, "a load is unaligned");
    return wanted ? *static_cast<const uint32_t *>(from) : 0;
}

inline void proxy_fence_shared() {}
inline void prefetch(const void *) {}
inline void copy_async(uint32_t to, const void * from, bool valid) { emulator::start_copy(to, valid ? from : nullptr); }
template <int AHEAD> void copy_async_ahead(uint32_t to, const void * from, bool valid) { copy_async(to, from, valid); }
inline void copy_commit() { emulator::commit_copies(); }
template <int PENDING> void copy_wait() { emulator::finish_copies(PENDING); }

inline void prefetch_bulk(const void * from, int bytes) {
    emulator::expect((uintptr_t(from) | bytes) % 16 == 0 && bytes > 0, "a prefetch is unaligned");
}

inline void arrive_after_copies(uint32_t barrier) {
    emulator::commit_copies();
    emulator::finish_copies(0);
    emulator::arrive(barrier, 0);
}

inline void stream_bulk(uint32_t to, const void * from, int bytes, uint32_t barrier) {
    prefetch_bulk(from, bytes);
    emulator::shared_piece(to + bytes - 16);
    char * const first = emulator::shared_piece(to);
    std::memset(first, 0xff, bytes);
    emulator::expect_bytes(barrier, bytes);
    emulator::start_transfer(barrier, bytes, [=] { std::memcpy(first, from, bytes); });
}

} // namespace ssd::ptx
