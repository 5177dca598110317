// ldmatrix and mma.sync, with the layouts that the PTX manual gives. A word of lane 4g + q holds part q of row g of a
// matrix of 8 rows by 16 bytes.

#pragma once

#include "cuda_runtime.h"
#include "small_floats.h"

namespace emulator {

template <class Format> struct Product {
    static constexpr int PER_WORD = 32 / Format::BITS, K = 8 * PER_WORD;

    float * d;
    const uint32_t * a;
    uint32_t b[2];

    // The hardware keeps products exact and truncates their sum. This rounds it.
    static void step(Product * const * lanes) {
        float left[16][K], right[K][8];
        for (int lane = 0; lane < LANES; ++lane) {
            for (int i = 0; i < 2 * PER_WORD; ++i) {
                const int half = i / PER_WORD, shift = i % PER_WORD * Format::BITS;
                const int k = half * K / 2 + lane % 4 * PER_WORD + i % PER_WORD;
                left[lane / 4][k] = Format::decode(lanes[lane]->a[2 * half] >> shift);
                left[lane / 4 + 8][k] = Format::decode(lanes[lane]->a[2 * half + 1] >> shift);
                right[k][lane / 4] = Format::decode(lanes[lane]->b[half] >> shift);
            }
        }
        for (int row = 0; row < 16; ++row) {
            double sums[8] = {};
            for (int k = 0; k < K; ++k) {
                for (int column = 0; column < 8; ++column) {
                    sums[column] += double(left[row][k]) * right[k][column];
                }
            }
            for (int column = 0; column < 8; ++column) {
                float & sum = lanes[row % 8 * 4 + column / 2]->d[row / 8 * 2 + column % 2];
                sum = float(sum + sums[column] * error_of_scale());
            }
        }
    }

    static void run(float * d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
        Product operands{d, a, {b0, b1}};
        meet<Product, step>(operands);
    }
};

struct IntegerProduct {
    int * d;
    const uint32_t * a;
    uint32_t b[2];

    static void step(IntegerProduct * const * lanes) {
        int8_t left[16][32], right[8][32];
        for (int lane = 0; lane < LANES; ++lane) {
            for (int half = 0; half < 2; ++half) {
                const int k = 16 * half + lane % 4 * 4;
                std::memcpy(left[lane / 4] + k, lanes[lane]->a + 2 * half, 4);
                std::memcpy(left[lane / 4 + 8] + k, lanes[lane]->a + 2 * half + 1, 4);
                std::memcpy(right[lane / 4] + k, lanes[lane]->b + half, 4);
            }
        }
        for (int row = 0; row < 16; ++row) {
            for (int column = 0; column < 8; ++column) {
                int sum = 0;
                for (int k = 0; k < 32; ++k) {
                    sum += left[row][k] * right[column][k];
                }
                lanes[row % 8 * 4 + column / 2]->d[row / 8 * 2 + column % 2] += int(float(sum) * error_of_scale());
            }
        }
    }

    static void run(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, const int (&c)[4]) {
        std::copy_n(c, 4, d);
        IntegerProduct operands{d, a, {b0, b1}};
        meet<IntegerProduct, step>(operands);
    }
};

template <bool TRANSPOSED> struct MatrixLoad {
    uint32_t * words;
    const uint16_t * row;

    static void step(MatrixLoad * const * lanes) {
        for (int lane = 0; lane < LANES; ++lane) {
            for (int matrix = 0; matrix < 4; ++matrix) {
                const auto at = [&](int i, int j) {
                    return lanes[8 * matrix + (TRANSPOSED ? j : i)]->row[TRANSPOSED ? i : j];
                };
                lanes[lane]->words[matrix] = at(lane / 4, lane % 4 * 2) | uint32_t(at(lane / 4, lane % 4 * 2 + 1))
                                                                              << 16;
            }
        }
    }

    static void run(uint32_t (&words)[4], uint32_t row) {
        MatrixLoad operands{words, reinterpret_cast<const uint16_t *>(shared_piece(row))};
        meet<MatrixLoad, step>(operands);
    }
};

} // namespace emulator

namespace ssd::ptx {

constexpr bool HAS_FP8 = true;

constexpr auto mma = emulator::Product<emulator::F16>::run;
constexpr auto mma_bf16 = emulator::Product<emulator::BF16>::run;
constexpr auto mma_fp8 = emulator::Product<emulator::E4M3>::run;
constexpr auto mma_int8 = emulator::IntegerProduct::run;
constexpr auto load_matrices = emulator::MatrixLoad<false>::run;
constexpr auto load_transposed_matrices = emulator::MatrixLoad<true>::run;

inline void mma_half_depth(float * d, uint32_t a0, uint32_t a1, uint32_t b) { mma(d, {a0, a1, 0, 0}, b, 0); }

inline void mma_int8_half_depth(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b, const int (&c)[4]) {
    mma_int8(d, {a0, a1, 0, 0}, b, 0, c);
}

inline uint32_t transpose_matrix(uint32_t word) {
    const int row = threadIdx.x % emulator::LANES / 4, q = threadIdx.x % 4;
    const auto from_row = [&](int other) {
        return __shfl_sync(~0u, word, 4 * other + row / 2) >> row % 2 * 16 & 0xffff;
    };
    const uint32_t low = from_row(2 * q);
    return low | from_row(2 * q + 1) << 16;
}

} // namespace ssd::ptx
