// A product reads its operands and writes its sums as late as can be: once its warp waits for it.

#pragma once

#include "arch/tiles.cuh"
#include "arch/wgmma_descriptors.cuh"

#include <array>
#include <optional>

namespace emulator {

struct WarpgroupProduct {
    float * d;
    int n;
    bool adds, is_transposed; // the last is of b
    const uint32_t * a;       // without it, there is a descriptor.
    uint64_t a_descriptor, b_descriptor;
    bool is_bf16 = false;
    std::optional<std::array<uint32_t, 4>> kept = {}; // in place of `a`, whose variable may be gone by then
};

void start_product(const WarpgroupProduct & product);
void commit_products();
void finish_products(int n_group_left);

} // namespace emulator

namespace ssd::ptx {

constexpr bool HAS_WGMMA = true;

inline char * swizzled_shared() { return emulator::block_shared(emulator::own_rank()); }

template <bool ADD, int N> void wgmma_shared(float (&d)[N], uint64_t a, uint64_t b) {
    emulator::start_product({d, 2 * N, ADD, false, nullptr, a, b});
}

template <int N> void wgmma_transposed(float (&d)[N], const uint32_t (&a)[4], uint64_t b) {
    emulator::start_product({d, 2 * N, true, true, a, 0, b});
}

template <bool BF16, int N> void wgmma_add(float (&d)[N], const uint32_t (&a)[4], uint64_t b) {
    emulator::start_product({d, 2 * N, true, false, a, 0, b, BF16, {{a[0], a[1], a[2], a[3]}}});
}

template <int N> void wgmma_first(float (&d)[N], const uint32_t (&a)[4], uint64_t b) {
    emulator::start_product({d, 2 * N, false, false, a, 0, b});
}

template <int N> void wgmma_first_transposed(float (&d)[N], const uint32_t (&a)[4], uint64_t b) {
    emulator::start_product({d, 2 * N, false, true, a, 0, b});
}

template <class Registers> void pin(Registers &) {}
inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::commit_products(); }
template <int PENDING> void wgmma_wait() { emulator::finish_products(PENDING); }
template <int N> void lower_registers() {}
template <int N> void raise_registers() {}

} // namespace ssd::ptx
