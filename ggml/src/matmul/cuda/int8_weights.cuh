// Weights on their way to the int8 engine: the copying of raw rows, and their unpacking.

#pragma once

#include "arch/ptx/copy.cuh"
#include "matmul/cuda/int8_operands.cuh"
#include "weights/staged.cuh"

namespace ssd::matmul::int8 {

template <class Format> constexpr bool HAS_MINIMA = facts_of<Format>().has_minima();
template <class Format> constexpr bool HAS_HALVES = facts_of<Format>().has_half_scales();

// The ROWS rows of a matrix from `first_row` on, of any alignment. The last unit of the last that exists stands for all
// that lies past it.
template <class Format, int ROWS> class RawRows {
    static constexpr int UNITS = StagedRow<Format>::UNITS;

  public:
    SSD_DEVICE RawRows(const char * matrix, const Weights & w, int first_row)
        : row_bytes(uint32_t(w.row_bytes)), skew(uintptr_t(matrix + first_row * w.row_bytes) % 16),
          last(skew + lesser(w.n_row - first_row, ROWS) * row_bytes - 1),
          base(matrix + first_row * w.row_bytes - skew) {}

    // For THREADS threads. place(row) is where a row goes from `stage` on.
    template <int THREADS, int FIRST_UNIT = 0, class Place>
    SSD_DEVICE void copy(uint32_t stage, Place place, unsigned step) const {
        constexpr int REST = UNITS - FIRST_UNIT, LANES = REST > 2 ? 8 : 2;
        const unsigned own_row = threadIdx.x % THREADS / LANES, unit = FIRST_UNIT + threadIdx.x % LANES;
        const uint32_t from = offset_of(own_row) + typename StagedRow<Format>::Unit(unit).offset(step);
        SSD_UNROLL
        for (int row = 0; row < ROWS && unit < UNITS; row += THREADS / LANES) {
            ptx::copy_async_ahead<256>(stage + place(own_row) + unit * 16 + place(row),
                                       ptx::advance(base, lesser(from + row * row_bytes, last) & ~15u), true);
        }
        if constexpr (REST > LANES) {
            copy<THREADS, FIRST_UNIT + LANES>(stage, place, step);
        }
    }

    // From an aligned address.
    SSD_DEVICE uint32_t offset_of(unsigned row) const { return skew + row * row_bytes; }

  private:
    uint32_t row_bytes, skew, last;
    const char * base;
};

// 32 weights of a row, as the engine takes them.
template <class Format> struct Unpacked {
    Unpacked() = default;

    // The arguments are StagedRow::decode()'s. Codes are shifted to the top of their bytes, where one flipped bit takes
    // their zero off.
    SSD_DEVICE Unpacked(const char * staged, uint32_t address, int n_column, int step, int quarter) {
        const Codes<float> given =
            StagedRow<Format>::template decode<float>(staged, address, n_column, {step, quarter, nullptr});
        const int spread = 128 / given.zero;
        const auto word = [&](int w) { return given.words[w] * spread ^ 0x80808080; };
        SSD_UNROLL
        for (int w = 0; w < 8; w += 4) {
            codes[w / 4] = {word(w), word(w + 1), word(w + 2), word(w + 3)};
        }
        const float first = given.scale[0] / spread;
        scales = {first, HAS_HALVES<Format> ? given.scale[1] / spread : first * -ROUNDER};
        minimum = -given.minimum[0];
    }

    uint4 codes[2];
    float2 scales; // of each 16 weights; or the one scale, and what takes ROUNDER off a scaled sum
    float minimum; // negated
};

} // namespace ssd::matmul::int8
