// How the rows of K and V get into a slot of the ring. A warp calls copy() to start its 16 rows on their way, and
// expand() once its copies have come.

#pragma once

#include "arch/ring.cuh"
#include "ops/attention/problem.h"
#include "weights/staged.cuh"

namespace ssd::cuda::attention {

struct PlainCache {
    template <int TYPE, class Row> SSD_DEVICE void copy(Slot<TYPE> slot, bool, unsigned wanted, Row row_at) const {
        slot.copy(wanted, row_at);
    }
    SSD_DEVICE void expand(char *, bool) const {}
};

// The raw rows arrive in the warp's own part of the slot, and become F16 in place.
struct QuantizedCache : CacheTypes {
    using Rows = Slot<GGML_SSD_F16>;

    template <class Row> SSD_DEVICE void copy(Rows slot, bool is_v, unsigned wanted, Row row_at) const {
        char * const raw = dynamic_shared() + (slot.address - ptx::shared_address(dynamic_shared())) + own_part();
        const int row_bytes = is_q8(is_v) ? Q8_0::piece(0, 0).bytes : Q4_0::piece(0, 0).bytes;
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

    // The lane 4g + q decodes the block q of the rows g and g + 8.
    SSD_DEVICE void expand(char * slot, bool is_v) const {
        char * const own = slot + own_part();
        __syncwarp();
        Codes<__half> codes[2];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const char * const raw = own + (lane_row() + 8 * r) * PITCH;
            const cuda::Place place{0, lane() % 4, nullptr};
            codes[r] = is_q8(is_v) ? StagedRow<Q8_0>::decode<__half>(raw, raw[UNITS * 16], ring::DIM, place)
                                   : StagedRow<Q4_0>::decode<__half>(raw, raw[UNITS * 16], ring::DIM, place);
        }
        __syncwarp();
        SSD_UNROLL
        for (int i = 0; i < 8; ++i) {
            *reinterpret_cast<uint4 *>(own + Rows::offset(lane_row() + i / 4 * 8, lane() % 4 * 4 + i % 4)) =
                codes[i / 4].eight(i % 4);
        }
    }

  private:
    using Q8_0 = decltype(format_of<WeightType::Q8_0>());
    using Q4_0 = decltype(format_of<WeightType::Q4_0>());

    // After a raw row's units comes one with its offset in the first. That also puts the rows in different banks.
    static constexpr int UNITS = StagedRow<Q8_0>::UNITS, PITCH = (UNITS + 1) * 16;
    static_assert(PITCH <= Rows::ROW_BYTES && TILE * UNITS % WARP == 0);

    SSD_DEVICE bool is_q8(bool is_v) const { return (is_v ? v : k) == WeightType::Q8_0; }
    SSD_DEVICE static int own_part() { return threadIdx.x / WARP * TILE * Rows::ROW_BYTES; }
};

} // namespace ssd::cuda::attention
