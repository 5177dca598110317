// Raw weights on their way to an engine: into a stage of a ring, and from there into a thread's registers.
//
// A stage has one step of each of a block's rows, as the 16-byte units that cover it. The main loops have different
// numbers of threads to spare for the copies, so each has its own assignment of threads to units.

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "matmul/cuda/job.h"
#include "weights/staged.cuh"

namespace ssd::matmul {

template <class Format> struct Loader {
    static constexpr int UNITS = StagedRow<Format>::UNITS;
    using Unit = typename StagedRow<Format>::Unit;

    // For ROWS rows from `first` on, and THREADS threads, of which each has one unit. What lies past the matrix is
    // zeros.
    template <int ROWS, int THREADS>
    SSD_DEVICE static void load_tile(uint32_t stage, const Weights & w, const char * first, int thread, int step) {
        constexpr int ROWS_AT_ONCE = THREADS / UNITS;
        const int own_row = thread / UNITS, unit = thread % UNITS;
        const uint32_t to = stage + unit * 16;
        const char * const end = w.data + w.n_row * w.row_bytes;
        const char * from = first + own_row * w.row_bytes + Unit(unit).offset(step);
#pragma unroll 4
        for (int row = own_row < ROWS_AT_ONCE ? own_row : ROWS; row < ROWS; row += ROWS_AT_ONCE) {
            const char * aligned = reinterpret_cast<const char *>(uintptr_t(from) & ~uintptr_t(15));
            ptx::copy_async_ahead<256>(to + gemm::row_place(row, UNITS), aligned, aligned < end);
            from += ROWS_AT_ONCE * w.row_bytes;
        }
    }

    // The same from a matrix of any alignment, for threads that also multiply. A thread's rows are a multiple of 16
    // apart, so they are all aligned alike, and each copy takes three instructions.
    template <int ROWS, int THREADS, int FIRST_UNIT = 0>
    SSD_DEVICE static void load_rows(uint32_t stage, const Weights & w, int first_row, int thread, int step) {
        constexpr int REST = UNITS - FIRST_UNIT, LANES = REST > 2 ? 8 : 2, ROWS_AT_ONCE = THREADS / LANES;
        static_assert(ROWS_AT_ONCE % 16 == 0 && ROWS % ROWS_AT_ONCE == 0);
        const int own_row = thread / LANES, unit = FIRST_UNIT + thread % LANES, row_bytes = int(w.row_bytes);
        const char * const first = w.data + first_row * w.row_bytes;
        const int skew = uintptr_t(first) % 16, from = (skew + own_row * row_bytes + Unit(unit).offset(step)) & ~15;
        const int rest = skew + lesser(w.n_row - first_row, ROWS) * row_bytes - from;
        char * const own = const_cast<char *>(ptx::advance(first - skew, from));
        SSD_UNROLL
        for (int row = 0; row < ROWS && unit < UNITS; row += ROWS_AT_ONCE) {
            ptx::copy_async_ahead<256>(stage + gemm::row_place(own_row, UNITS) + unit * 16 +
                                           gemm::row_place(row, UNITS),
                                       ptx::advance(own, row_bytes, row), row * row_bytes < rest);
        }
        if constexpr (REST > LANES) {
            load_rows<ROWS, THREADS, FIRST_UNIT + LANES>(stage, w, first_row, thread, step);
        }
    }

    // For an expert's groups of rows, and 64 threads, of which eight share a row. Group i has runs of 16 rows that are
    // `run_stride` apart, from first_row(i) on. What lies past the expert's last row is zeros.
    template <class FirstRow>
    SSD_DEVICE static void load_groups(uint32_t stage, const Weights & w, const char * expert, FirstRow first_row,
                                       int run_stride, int thread, int step) {
        using grouped::GROUP_ROWS, grouped::row_place;
        const uint32_t row_bytes = uint32_t(w.row_bytes), run_bytes = run_stride * row_bytes;
        const uint32_t skew = uintptr_t(expert) % 16, end = skew + w.n_row * row_bytes;
        SSD_UNROLL
        for (int first_unit = 0; first_unit < UNITS; first_unit += 8) {
            const int own_row = thread / 8, unit = first_unit + thread % 8;
            if (unit < UNITS) {
                const uint32_t to = stage + row_place(own_row, UNITS) + unit * 16;
                const uint32_t own = skew + own_row * row_bytes + Unit(unit).offset(step);
#pragma unroll 1
                for (int group = 0; group < grouped::CONSUMER_GROUPS; ++group) {
                    const uint32_t first = own + first_row(group) * row_bytes;
                    SSD_UNROLL
                    for (int i = 0; i < GROUP_ROWS / 8; ++i) {
                        const uint32_t from = (first + i / 2 * run_bytes + i % 2 * 8 * row_bytes) & ~15u;
                        ptx::copy_async_ahead<128>(to + group * row_place(GROUP_ROWS, UNITS) + row_place(8 * i, UNITS),
                                                   ptx::advance(expert - skew, from), from < end);
                    }
                }
            }
        }
    }

    // The same for whole blocks from an even step on, as N units for each row. Threads take the units of a run in turn.
    template <int N, class FirstRow>
    SSD_DEVICE static void load_blocks(uint32_t stage, const Weights & w, const char * expert, FirstRow first_row,
                                       int run_stride, int thread, int step) {
        using grouped::GROUP_ROWS, grouped::row_place;
        const uint32_t row_bytes = uint32_t(w.row_bytes), run_bytes = run_stride * row_bytes;
        const uint32_t skew = uintptr_t(expert) % 16, end = skew + w.n_row * row_bytes;
#pragma unroll 1
        for (int i = thread; i < TILE * N; i += 2 * WARP) {
            const int row = unsigned(i) / N, unit = i - row * N;
            const uint32_t to = stage + row_place(row, N) + unit * 16;
            const uint32_t own = skew + row * row_bytes + Format::piece(0, step).offset + unit * 16;
            SSD_UNROLL
            for (int group = 0; group < grouped::CONSUMER_GROUPS; ++group) {
                const uint32_t first = (own + first_row(group) * row_bytes) & ~15u;
                SSD_UNROLL
                for (int run = 0; run < GROUP_ROWS / TILE; ++run) {
                    const uint32_t from = first + run * run_bytes;
                    ptx::copy_async_ahead<256>(to + row_place(group * GROUP_ROWS + run * TILE, N),
                                               ptx::advance(expert - skew, from), from < end);
                }
            }
        }
    }

    // For a warp's own 16 rows from `first_row` on, of a tile that is aligned to 16 bytes and has `n_row`. The tile's
    // last unit stands for all that lies past it.
    SSD_DEVICE static void load_own_rows(char * stage, const char * tile, int n_row, int row_bytes, int first_row,
                                         int step) {
        constexpr int ROWS_AT_ONCE = WARP / UNITS, PITCH = split_k::row_pitch(UNITS);
        const int row = lane() / UNITS, unit = lane() % UNITS;
        const Unit source(unit);
        const uint32_t last = n_row * row_bytes - 1, from = (first_row + row) * row_bytes + source.offset(step);
        const uint32_t to = ptx::shared_address(stage + (first_row + row) * PITCH) + unit * 16;
        SSD_UNROLL
        for (int first = 0; first < TILE; first += ROWS_AT_ONCE) {
            if (const uint32_t own = from + first * row_bytes;
                row < lesser(ROWS_AT_ONCE, TILE - first) && source.is_needed(own)) {
                ptx::copy_async_ahead<128>(to + first * PITCH, tile + (lesser(own, last) & ~15u), true);
            }
        }
    }
};

// A thread's weights of a step, as an engine's left operand: lane 4g + q has the quarter q of two rows.
template <class Format, class Engine, Encoding ENCODING> class Left {
  public:
    // `address` has the low bits of the row's own.
    SSD_DEVICE void decode(int r, const Weights & w, const char * staged, uint32_t address, int step) {
        rows[r] = StagedRow<Format>::template decode<typename Engine::Element>(staged, address, w.n_column,
                                                                               {step, lane() % 4, w.codebook});
    }

    // From a whole block, which begins within the unit `staged`. `address` has the low bits of its own.
    SSD_DEVICE void decode_half(int r, const char * staged, uint32_t address, int half) {
        const char * pieces[Format::N_PIECE];
        SSD_UNROLL
        for (int i = 0; i < Format::N_PIECE; ++i) {
            pieces[i] = staged + (Format::ALIGNMENT == 16 ? 0 : address % 16) + Format::piece(i, half).offset;
        }
        rows[r] = Format::template decode<typename Engine::Element>(pieces, {half, lane() % 4, nullptr});
    }

    // Word 2h + r of product k, in the order of the encoding's columns.
    SSD_DEVICE uint32_t word(int k, int h, int r) const {
        return ENCODING == Encoding::F16_TILES ? rows[r].pair(k, h, h + 2) : rows[r].pair(k, 2 * h, 2 * h + 1);
    }

    SSD_DEVICE void get(uint32_t (&words)[4], int k) const {
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            words[i] = word(k, i / 2, i % 2);
        }
    }

  private:
    decltype(Format::template decode<typename Engine::Element>(nullptr, {})) rows[2];
};

} // namespace ssd::matmul
