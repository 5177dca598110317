// Streams rows of 128 or 64 values through slots in shared memory, and multiplies them on mma.sync (Ampere and later).
//
// Columns are in the hardware's own order here: Tile(r, j) is row lane_row() + 8r and column tile_column(j).

#pragma once

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/reductions.cuh"
#include "arch/ring.h"
#include "arch/rows.cuh"
#include "arch/scales.cuh"

namespace ssd::cuda {

constexpr int RING_THREADS = ring::WARPS * WARP;

SSD_DEVICE int column_step(int j) { return j / 2 * 8 + j % 2; }
SSD_DEVICE int tile_column(int j) { return lane() % 4 * 2 + column_step(j); }

// A bit for each of the first `count` of 16 rows or columns.
SSD_DEVICE unsigned first_bits(int count) { return (1u << lesser(greater(count, 0), TILE)) - 1; }

// Rows of one type in a slot. A row's 16-byte pieces are permuted by its number, so that ldmatrix meets no conflicts.
template <int TYPE, int WIDTH = ring::DIM> struct Slot {
    static constexpr int ROW_BYTES = WIDTH * (TYPE == GGML_SSD_E4M3 ? 1 : 2);
    static constexpr int BYTES = ring::SLOT_ROWS * ROW_BYTES;
    static constexpr int PIECES = ROW_BYTES / 16;
    static constexpr int STEPS = PIECES / 2; // of a product along a row

    using Words = uint32_t[4];

    uint32_t address;

    SSD_DEVICE static int offset(int row, int piece) { return row * ROW_BYTES + (piece ^ row % 8) * 16; }

    // Starts copying this warp's 16 rows, of which row i is at row_at(i). Those whose bit is not in `wanted` become
    // zeros, and are not read. Eight lanes take a line of the cache.
    template <class Row> SSD_DEVICE void copy(unsigned wanted, Row row_at) const {
        const uint32_t rows = address + threadIdx.x / WARP * TILE * ROW_BYTES;
        SSD_UNROLL
        for (int first = 0; first < TILE; first += WARP / 8) {
            const int i = first + lane() / 8;
            const char * from = row_at(i) + lane() % 8 * 16;
            SSD_UNROLL
            for (int line = 0; line < ROW_BYTES; line += 128) {
                ptx::copy_async(rows + offset(i, lane() % 8) + line, from + line, wanted >> i & 1);
            }
        }
    }

    // The 16 rows from a multiple of 16, as a left-hand operand.
    SSD_DEVICE void load(Words & words, int first_row, int step) const {
        ptx::load_matrices(words, lane_address(first_row, step));
    }

    // sum[m] += a[m] rows^T, for the 16 rows from `first_row`.
    template <int M>
    SSD_DEVICE void add_dots(Tile (&sum)[M], const Words (&a)[M][STEPS], int first_row, int step) const {
        Words b;
        ptx::load_matrices(b, address + first_row * ROW_BYTES +
                                  offset(lane() / TILE * 8 + lane() % 8, 2 * step + lane() / 8 % 2));
        SSD_UNROLL
        for (int m = 0; m < M; ++m) {
            mma_of<TYPE>(sum[m].v, a[m][step], b[0], b[1]);
            mma_of<TYPE>(sum[m].v + 4, a[m][step], b[2], b[3]);
        }
    }

    // sum += a rows, for the 16 columns of `step`.
    SSD_DEVICE void add_weighted(Tile & sum, const Words & a, int first_row, int step) const {
        Words b;
        ptx::load_transposed_matrices(b, lane_address(first_row, step));
        mma_of<TYPE>(sum.v, a, b[0], b[1]);
        mma_of<TYPE>(sum.v + 4, a, b[2], b[3]);
    }

  private:
    SSD_DEVICE uint32_t lane_address(int first_row, int step) const {
        return address + first_row * ROW_BYTES + offset(lane() % TILE, 2 * step + lane() / TILE);
    }
};

// A row of which each lane holds four values, rounded to 16 bits. It stands for those values times `unit`, a power of
// two.
template <int TYPE> struct RoundedRow {
    uint2 words;
    float unit;

    SSD_DEVICE explicit RoundedRow(const Quad & v) : RoundedRow(v, warp_max(largest_magnitude({v}))) {}

    SSD_DEVICE RoundedRow(const Quad & v, float largest) {
        constexpr float RANGE = TYPE == GGML_SSD_F16 ? 0x1p13f : 1;
        const Scale scale(largest);
        const float factor = scale.inverse() * RANGE;
        words = {round_pair<TYPE>(v[0] * factor, v[1] * factor), round_pair<TYPE>(v[2] * factor, v[3] * factor)};
        unit = scale.value() / RANGE;
    }
};

// Every thread of the block makes the same calls. Loader::load(slot) starts the copies of the next item, if there is
// one.
template <int TYPE, class Loader, int WIDTH = ring::DIM> class Ring {
  public:
    // Fills all slots but the last, which is the caller's until the first next().
    SSD_DEVICE Ring(int n_slot, const Loader & loader) : n_slot(n_slot), free(n_slot - 1), loader(loader) {
#pragma unroll 1
        for (int index = 0; index < free; ++index) {
            fill(index);
        }
    }

    // Waits for the next item, and gives up the one before. Warps that read only their OWN_ROWS need not keep in step.
    template <bool OWN_ROWS = false> SSD_DEVICE Slot<TYPE, WIDTH> next() {
        return next<OWN_ROWS>([](char *) {});
    }

    // The same, and prepare(memory) may change the warp's own rows of the item before other warps see them.
    template <bool OWN_ROWS, class Prepare> SSD_DEVICE Slot<TYPE, WIDTH> next(Prepare prepare) {
        if (n_slot == ring::MANY_SLOTS) {
            ptx::copy_wait<ring::MANY_SLOTS - 2>();
        } else {
            ptx::copy_wait<ring::FEW_SLOTS - 2>();
        }
        prepare(memory(free + 1 < n_slot ? free + 1 : 0));
        OWN_ROWS ? __syncwarp() : __syncthreads();
        fill(free);
        free = free + 1 < n_slot ? free + 1 : 0;
        return slot(free);
    }

    SSD_DEVICE static Slot<TYPE, WIDTH> slot(int index) { return {ptx::shared_address(memory(index))}; }
    SSD_DEVICE static char * memory(int index) { return dynamic_shared() + index * Slot<TYPE, WIDTH>::BYTES; }

  private:
    SSD_DEVICE void fill(int index) {
        loader.load(slot(index));
        ptx::copy_commit();
    }

    const int n_slot;
    int free;
    Loader loader;
};

} // namespace ssd::cuda
