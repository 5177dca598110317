// A matvec's token. Each 32 columns are a *slice*: 16-bit integers, and the value of one unit of them.

#pragma once

#include "arch/activations.cuh"
#include "arch/reductions.cuh"
#include "matmul/cuda/routing.cuh"
#include "weights/formats.cuh"

namespace ssd::matmul::matvec {

struct alignas(16) Slice {
    uint32_t pairs[QUARTER / 2];
    float unit;
};

static_assert(sizeof(Slice) == SLICE_BYTES && QUARTER == THREAD_COLUMNS);

// A lane's part of a slice.
struct Octet {
    float v[8];

    SSD_DEVICE static Octet at(const float * aligned, bool exists) {
        Octet octet{};
        if (exists) {
            const Quad low = Quad::at(aligned), high = Quad::at(aligned + 4);
            octet = {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
        }
        return octet;
    }
};

// For the slice's four lanes. A NaN or an infinity shows in the unit.
SSD_DEVICE void round_slice(const Octet & values, Slice * slice, bool exists) {
    constexpr float LARGEST = 32767;
    constexpr float ROUNDER = 0x1.8p23f; // adding it leaves an integer in the low bits
    float bound = 0x1p-111f;
    SSD_UNROLL
    for (const float value : values.v) {
        bound = ptx::max_or_nan(bound, fabsf(value));
    }
    SSD_UNROLL
    for (int distance = 1; distance < 4; distance *= 2) {
        bound = ptx::max_or_nan(bound, __shfl_xor_sync(ALL_LANES, bound, distance));
    }
    const float unit = bound * (1 / LARGEST), factor = ptx::reciprocal(unit);
    const auto pair = [&](int j) {
        return __byte_perm(__float_as_uint(fmaf(values.v[j], factor, ROUNDER)),
                           __float_as_uint(fmaf(values.v[j + 1], factor, ROUNDER)), 0x5410);
    };
    if (exists) {
        reinterpret_cast<uint4 *>(slice->pairs)[lane() % 4] = {pair(0), pair(2), pair(4), pair(6)};
        if (lane() % 4 == 0) {
            slice->unit = unit;
        }
    }
}

// Adjacent rows of activations, which `n_thread` threads round once they have applied the function. Of a norm they
// leave the divisor to norm_factor().
struct SliceEncoder {
    const float *data, *factors;
    int n_value, n_thread;
    Slice * slices;
    float * squares;

    template <Prologue FUNCTION> SSD_DEVICE void run() const {
        constexpr bool HAS_FACTORS = FUNCTION == Prologue::NORM || FUNCTION == Prologue::SWIGLU;
        constexpr int BATCH = HAS_FACTORS ? 2 : 4;
#pragma unroll 1
        for (int first = 8 * threadIdx.x; first - 8 * lane() < n_value; first += BATCH * 8 * n_thread) {
            Octet values[BATCH], weights[BATCH];
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                const int column = first + i * 8 * n_thread;
                values[i] = Octet::at(data + column, column < n_value);
                weights[i] = Octet::at(factors + column, HAS_FACTORS && column < n_value);
            }
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                if (const int column = first + i * 8 * n_thread; i == 0 || column - 8 * lane() < n_value) {
                    encode<FUNCTION>(values[i], weights[i], column);
                }
            }
        }
    }

    template <Prologue FUNCTION> SSD_DEVICE void encode(Octet values, const Octet & weights, int column) const {
        float sum = 0;
        SSD_UNROLL
        for (int j = 0; j < 8; ++j) {
            float & v = values.v[j];
            sum = fmaf(v, v, sum);
            v = FUNCTION == Prologue::NORM           ? v * weights.v[j]
                : FUNCTION == Prologue::SWIGLU       ? silu(v) * weights.v[j]
                : FUNCTION == Prologue::SQUARED_RELU ? (v > 0 ? v * v : 0)
                                                     : v;
        }
        SSD_UNROLL
        for (int distance = 1; FUNCTION == Prologue::NORM && distance < NORM_SEGMENT / 8; distance *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
        round_slice(values, slices + column / QUARTER, column < n_value);
        if (FUNCTION == Prologue::NORM && column % NORM_SEGMENT == 0 && column < n_value) {
            squares[column / NORM_SEGMENT] = sum;
        }
    }

    SSD_DEVICE void run(Prologue function) const {
        function == Prologue::NORM           ? run<Prologue::NORM>()
        : function == Prologue::SWIGLU       ? run<Prologue::SWIGLU>()
        : function == Prologue::SQUARED_RELU ? run<Prologue::SQUARED_RELU>()
                                             : run<Prologue::NONE>();
    }
};

// For four lanes whose slices share a NORM_SEGMENT.
SSD_DEVICE float norm_factor(const Activations & a, const float * squares, int slice) {
    const int n_segment = ceil_div(a.norm_length, NORM_SEGMENT);
    if (a.norm_length < a.n_column) {
        squares += slice * QUARTER / a.norm_length * n_segment;
    }
    float sum = 0;
#pragma unroll 4
    for (int i = lane() % 4; i < n_segment; i += 4) {
        sum += squares[i];
    }
    return rsqrtf(fmaf(row_sum(sum), ptx::reciprocal(float(a.norm_length)), a.epsilon));
}

// A slice in a thread's registers.
class HeldSlice {
  public:
    SSD_DEVICE explicit HeldSlice(const Slice & from) : slice(from) {
        SSD_UNROLL
        for (int i = 0; i < QUARTER / 2; ++i) {
            sums[i / 8] = ptx::dot_low_bytes(slice.pairs[i], 0x0101, sums[i / 8]);
        }
    }

    SSD_DEVICE void multiply(float factor) { slice.unit *= factor; }

    // With its columns of a row, where it is slice `number`.
    template <class Format> SSD_DEVICE float dot(const char * row, int number, const void * codebook) const {
        if constexpr (std::is_same_v<Format, Q5_0>) {
            return dot(Format::block_at(row, number));
        } else {
            const char * pieces[Format::N_PIECE];
            SSD_UNROLL
            for (int i = 0; i < Format::N_PIECE; ++i) {
                pieces[i] = row + Format::piece(i, number / 4).offset;
            }
            return dot(Format::template decode<float>(pieces, {number / 4, number % 4, codebook}));
        }
    }

  private:
    using Q5_0 = SmallBlocks<WeightType::Q5_0, 5>;

    // The pairs `low` and `high` with the two halves of a word.
    SSD_DEVICE int add(int sum, uint32_t bytes, int low, int high) const {
        return ptx::dot_high_bytes(slice.pairs[high], bytes, ptx::dot_low_bytes(slice.pairs[low], bytes, sum));
    }

    // Most of a Nemotron's Q4_K_M is Q5_0. Joining its fifth bits to their nibbles costs more than multiplying them
    // apart. Bits stay where a mask leaves them, so the three sums are 1, 4 and 16 times what they stand for.
    SSD_DEVICE float dot(const Q5_0::Block & block) const {
        int ones = -16 * (sums[0] + sums[1]), fours = 0, sixteens = 0;
        SSD_UNROLL
        for (int w = 0; w < 4; ++w) {
            ones = add(ones, block.payload[1 + w] & NIBBLES, 2 * w, 2 * w + 1);
            sixteens = add(sixteens, block.payload[1 + w] & ~NIBBLES, 8 + 2 * w, 9 + 2 * w);
        }
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            // Each byte of bits comes twice, so that a pair of columns has the same place in both.
            const uint32_t bits = __byte_perm(block.payload[0], block.payload[0] >> 1, half ? 0x7362 : 0x5140);
            SSD_UNROLL
            for (int j = 0; j < 4; j += 2) {
                const uint32_t placed = j ? bits : bits << 4;
                ones = add(ones, placed & 0x10101010, 8 * half + j, 8 * half + j + 4);
                fours = add(fours, placed & 0x40404040, 8 * half + j + 1, 8 * half + j + 5);
            }
        }
        return float(ones + (fours >> 2) + (sixteens >> 4)) * __half2float(block.scale) * slice.unit;
    }

    SSD_DEVICE float dot(const Codes<float> & codes) const {
        float product = 0;
        SSD_UNROLL
        for (int half = 0; half < 2; ++half) {
            int exact = -codes.zero * sums[half];
            SSD_UNROLL
            for (int w = 4 * half; w < 4 * half + 4; ++w) {
                exact = add(exact, codes.words[w], 2 * w, 2 * w + 1);
            }
            product = fmaf(float(exact), codes.scale[half], fmaf(-codes.minimum[half], float(sums[half]), product));
        }
        return product * slice.unit;
    }

    Slice slice;
    int sums[2] = {};
};

} // namespace ssd::matmul::matvec
