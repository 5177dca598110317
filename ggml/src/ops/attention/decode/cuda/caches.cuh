// How the rows of K and V get into a slot of the ring. A warp calls copy() to start its 16 rows on their way, and
// expand() once its copies have come.

#pragma once

#include "arch/ring.cuh"
#include "ops/attention/problem.h"
#include "weights/staged.cuh"

namespace ssd::cuda::attention {

struct PlainCache {
    SSD_DEVICE int bytes_of(int n_value, bool) const { return 2 * n_value; }

    template <class Rows, class Row> SSD_DEVICE void copy(Rows slot, bool, unsigned wanted, Row row_at) const {
        slot.copy(wanted, row_at);
    }
    SSD_DEVICE void expand(char *, bool) const {}
};

// The raw rows arrive in the warp's own part of the slot, and become F16 in place.
template <int WIDTH> struct QuantizedCache : CacheTypes {
    using Rows = Slot<GGML_SSD_F16, WIDTH>;

    SSD_DEVICE int bytes_of(int n_value, bool is_v) const {
        return (is_q8(is_v) ? Q8_0::piece(0, 0).bytes : Q4_0::piece(0, 0).bytes) * n_value / ring::DIM;
    }

    template <class Row> SSD_DEVICE void copy(Rows slot, bool is_v, unsigned wanted, Row row_at) const {
        char * const raw = dynamic_shared() + (slot.address - ptx::shared_address(dynamic_shared())) + own_part();
        const int row_bytes = bytes_of(WIDTH, is_v);
        SSD_UNROLL
        for (int first = 0; first < TILE * UNITS; first += WARP) {
            const int row = (first + lane()) / UNITS, unit = (first + lane()) % UNITS;
            const char * const from = row_at(row);
            const int within = uintptr_t(from) % 16;
            ptx::copy_async(ptx::shared_address(raw) + row * PITCH + unit * 16, from - within + unit * 16,
                            wanted >> row & 1 && unit * 16 < within + row_bytes);
            if (unit == 0) {
                raw[row * PITCH + UNITS * 16] = char(within);
            }
        }
    }

    // The lanes 4g to 4g + 3 share the blocks of the rows g and g + 8.
    SSD_DEVICE void expand(char * slot, bool is_v) const {
        constexpr int N = 2 * BLOCKS / 4;
        char * const own = slot + own_part();
        const auto row_of = [](int n) { return lane_row() + (4 * n + lane() % 4) / BLOCKS * 8; };
        const int block = lane() % BLOCKS;
        __syncwarp();
        Codes<__half> codes[N];
        SSD_UNROLL
        for (int n = 0; n < N; ++n) {
            const char * const raw = own + row_of(n) * PITCH;
            const cuda::Place place{0, block, nullptr};
            codes[n] = is_q8(is_v) ? StagedRow<Q8_0>::decode<__half>(raw, raw[UNITS * 16], WIDTH, place)
                                   : StagedRow<Q4_0>::decode<__half>(raw, raw[UNITS * 16], WIDTH, place);
        }
        __syncwarp();
        SSD_UNROLL
        for (int i = 0; i < 4 * N; ++i) {
            *reinterpret_cast<uint4 *>(own + Rows::offset(row_of(i / 4), block * 4 + i % 4)) =
                codes[i / 4].eight(i % 4);
        }
    }

  private:
    using Q8_0 = decltype(format_of<WeightType::Q8_0>());
    using Q4_0 = decltype(format_of<WeightType::Q4_0>());

    // A raw row may start 14 bytes into a unit. After its units comes one with that offset, which also puts the rows in
    // different banks.
    static constexpr int BLOCKS = WIDTH / QUARTER;
    static constexpr int UNITS = ceil_div(Q8_0::piece(0, 0).bytes * WIDTH / ring::DIM + 14, 16);
    static constexpr int PITCH = (UNITS + 1) * 16;
    static_assert(PITCH <= Rows::ROW_BYTES && TILE * UNITS % WARP == 0);

    SSD_DEVICE bool is_q8(bool is_v) const { return (is_v ? v : k) == WeightType::Q8_0; }
    SSD_DEVICE static int own_part() { return threadIdx.x / WARP * TILE * Rows::ROW_BYTES; }
};

} // namespace ssd::cuda::attention
