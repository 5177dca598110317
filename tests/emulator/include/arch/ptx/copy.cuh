#pragma once

#include "barriers.h"
#include "cuda_runtime.h"

namespace ssd::ptx {

inline char * advance(char * pointer, int stride, int count) { return pointer + int64_t(stride) * count; }
inline const char * advance(const char * pointer, uint32_t bytes) { return pointer + bytes; }

template <class T> T load_if(const void * from, bool wanted) {
    emulator::expect(!wanted || uintptr_t(from) % sizeof(T) == 0, "a load is unaligned");
    return wanted ? *static_cast<const T *>(from) : T{};
}

template <class T> void store_if(void * to, T value, bool wanted) {
    if (wanted) {
        emulator::expect(uintptr_t(to) % sizeof(T) == 0, "a store is unaligned");
        *static_cast<T *>(to) = value;
    }
}

constexpr auto load_word = load_if<uint32_t>;
constexpr auto load_pair = load_if<float2>;
constexpr auto load_quad = load_if<float4>;
constexpr auto store_word = store_if<uint32_t>;
inline void store_pair(void * to, float a, float b, bool wanted) { store_if(to, float2{a, b}, wanted); }

inline void proxy_fence_shared() {}
inline void prefetch(const void *) {}
inline void copy_async(uint32_t to, const void * from, bool valid = true) {
    emulator::start_copy(to, valid ? from : nullptr);
}
template <int AHEAD> void copy_async_ahead(uint32_t to, const void * from, bool valid) { copy_async(to, from, valid); }
template <int BYTES> void copy_few_async(uint32_t to, const void * from) { emulator::start_copy(to, from, BYTES); }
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

inline void start_bulk_copy(uint32_t to, const void * from, int bytes, uint32_t barrier, int rank) {
    prefetch_bulk(from, bytes);
    emulator::shared_piece(to + bytes - 16);
    char * const first = emulator::shared_piece(to, rank);
    std::memset(first, 0xff, bytes);
    emulator::start_transfer(emulator::in_block(barrier, rank), bytes, [=] { std::memcpy(first, from, bytes); });
}

inline void stream_bulk(uint32_t to, const void * from, int bytes, uint32_t barrier) {
    emulator::expect_bytes(barrier, bytes);
    start_bulk_copy(to, from, bytes, barrier, emulator::own_rank());
}

constexpr auto copy_bulk = stream_bulk;

inline bool elect_one() { return threadIdx.x % emulator::LANES == 0; }
inline uint64_t evict_first() { return 0; }

inline void copy_expected(uint32_t to, const void * from, int bytes, uint32_t barrier, uint64_t) {
    start_bulk_copy(to, from, bytes, barrier, emulator::own_rank());
}

} // namespace ssd::ptx
