// The grouped kernel's shared memory, and the four warps that fill it. Operands and raw weights have a ring each.

#pragma once

#include "arch/ptx/copy.cuh"
#include "arch/stage_ring.cuh"
#include "matmul/cuda/grouped/work.cuh"
#include "weights/staged.cuh"

namespace ssd::matmul::grouped {

constexpr int GROUP_WARPS = 4, CONSUMER_WARPS = CONSUMER_GROUPS * GROUP_WARPS;
constexpr int COPIERS = 2 * WARP; // for each ring. They take 8 rows at a time, with 8 lanes for each.
constexpr int LINE_BYTES = STEP;  // one assignment's half of a step, whose eighths are swizzled by the assignment

template <class Format, bool WGMMA> struct Rings {
    static constexpr int TOKENS = tile_tokens(WGMMA), HALF_BYTES = TOKENS * LINE_BYTES;
    static constexpr int UNITS = StagedRow<Format>::UNITS, WEIGHT_BYTES = row_place(BLOCK_ROWS, UNITS);
    // Where each lane releases a stage for itself, racecheck can follow. It does not see a __syncwarp() that is
    // compiled away.
    static constexpr int RELEASING_LANES = !WGMMA ? WARP : 1;

    StageRing<2 * HALF_BYTES> operands;
    StageRing<WEIGHT_BYTES> weights;

    SSD_DEVICE Rings(char * shared, const Layout & l)
        : operands(shared, l.n_operand_stage, shared + l.shared_bytes - BARRIER_BYTES),
          weights(shared + l.n_operand_stage * 2 * HALF_BYTES, l.n_weight_stage,
                  shared + l.shared_bytes - BARRIER_BYTES / 2) {}

    SSD_DEVICE void init() const {
        operands.init(COPIERS, CONSUMER_WARPS * RELEASING_LANES);
        weights.init(COPIERS, CONSUMER_WARPS * RELEASING_LANES);
    }

    // A tile is filled to a multiple of 16 with its last assignment.
    SSD_DEVICE void gather_operands(const Job & job, int thread) {
        const uint32_t pitch = uint32_t(operand_pitch(job.weights.n_column)) * 2;
        const int own_row = thread / 8, piece = thread % 8;
        job.for_each_item([&](const Item & item) {
            uint32_t offsets[TOKENS / 8];
            SSD_UNROLL
            for (int i = 0; i < TOKENS / 8; ++i) {
                const unsigned assignment = job.order[item.tile.first + lesser(8 * i + own_row, item.tile.count - 1)];
                offsets[i] = assignment / job.n_sharing * pitch;
            }
            const char * column = job.operands + piece * 16;
            for (int step = 0; step < item.n_step; ++step, column += 2 * LINE_BYTES, operands.advance()) {
                const uint32_t to =
                    ptx::shared_address(operands.stage()) + own_row * LINE_BYTES + (piece ^ own_row) * 16;
                operands.await_empty();
                SSD_UNROLL
                for (int i = 0; i < TOKENS / 8; ++i) {
                    if (i % 2 == 0 && 8 * i >= item.tile.count) {
                        break;
                    }
                    const char * from = ptx::advance(column, offsets[i]);
                    ptx::copy_async(to + 8 * i * LINE_BYTES, from);
                    ptx::copy_async(to + 8 * i * LINE_BYTES + HALF_BYTES, from + LINE_BYTES);
                }
                ptx::arrive_after_copies(operands.full());
            }
        });
    }

    // What lies past the expert's last row arrives as zeros.
    SSD_DEVICE void fetch_weights(const Job & job, int thread) {
        const Weights & m = job.weights;
        const int own_row = thread / 8;
        const uint32_t row_bytes = uint32_t(m.row_bytes), run_bytes = job.run_stride() * row_bytes;
        job.for_each_item([&](const Item & item) {
            const uint32_t skew = uintptr_t(job.weights_of(item)) % 16, end = skew + m.n_row * row_bytes;
            const char * const aligned = job.weights_of(item) - skew;
            const auto copy_unit = [&](int unit, int step) {
                const uint32_t to = ptx::shared_address(weights.stage()) + row_place(own_row, UNITS) + unit * 16;
                const uint32_t own = skew + own_row * row_bytes + typename StagedRow<Format>::Unit(unit).offset(step);
#pragma unroll 1
                for (int group = 0; group < CONSUMER_GROUPS; ++group) {
                    const uint32_t first = own + job.first_row(item.first_group + group) * row_bytes;
                    SSD_UNROLL
                    for (int i = 0; i < GROUP_ROWS / 8; ++i) {
                        const uint32_t from = (first + i / 2 * run_bytes + i % 2 * 8 * row_bytes) & ~15u;
                        ptx::copy_async_ahead<128>(to + group * row_place(GROUP_ROWS, UNITS) + row_place(8 * i, UNITS),
                                                   ptx::advance(aligned, from), from < end);
                    }
                }
            };
            for (int step = 0; step < item.n_step; ++step, weights.advance()) {
                weights.await_empty();
                SSD_UNROLL
                for (int first = 0; first < UNITS; first += 8) {
                    if (first + thread % 8 < UNITS) {
                        copy_unit(first + thread % 8, step);
                    }
                }
                ptx::arrive_after_copies(weights.full());
            }
        });
    }
};

} // namespace ssd::matmul::grouped
