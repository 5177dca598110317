// The CPU's one matrix product, on the compiler's vector extensions. It takes its instructions from the function that
// it is inlined into.

#pragma once

#include <cstdint>

namespace ssd::cpu {

constexpr int ROW_BLOCK = 4;

// out[r][c] = keep[r] out[r][c] + the sum over k of a[r][k] b[k][c]. `b` and `out` have rows of n_column floats.
struct Product {
    float * out;
    const float * keep; // NULL overwrites
    int keep_stride;
    const float * a;
    int a_stride_row, a_stride_k;
    const float * b;
    int n_row; // rounded up to ROW_BLOCK
    int n_column;
    int n_k;
    bool causal; // a[r][k] is zero for k > r
};

template <int WIDTH, int N_VECTOR> inline void multiply_columns(const Product & p, int column) {
    typedef float Vector __attribute__((vector_size(WIDTH * sizeof(float)), may_alias));
    const int64_t pitch = p.n_column / WIDTH;

    for (int row = 0; row < p.n_row; row += ROW_BLOCK) {
        Vector sum[ROW_BLOCK][N_VECTOR] = {};
        const float * a = p.a + row * p.a_stride_row;
        const Vector * b = reinterpret_cast<const Vector *>(p.b + column);
        for (int k = p.causal && row + ROW_BLOCK < p.n_k ? row + ROW_BLOCK : p.n_k; k > 0; --k) {
#pragma GCC unroll 8
            for (int r = 0; r < ROW_BLOCK; ++r) {
#pragma GCC unroll 8
                for (int v = 0; v < N_VECTOR; ++v) {
                    sum[r][v] += a[r * p.a_stride_row] * b[v];
                }
            }
            a += p.a_stride_k;
            b += pitch;
        }
#pragma GCC unroll 8
        for (int r = 0; r < ROW_BLOCK; ++r) {
            Vector * out = reinterpret_cast<Vector *>(p.out + column) + (row + r) * pitch;
#pragma GCC unroll 8
            for (int v = 0; v < N_VECTOR; ++v) {
                out[v] = p.keep ? p.keep[(row + r) * p.keep_stride] * out[v] + sum[r][v] : sum[r][v];
            }
        }
    }
}

// MAX_VECTORS x ROW_BLOCK sums, MAX_VECTORS operands and one broadcast must fit the registers.
template <int WIDTH, int MAX_VECTORS> inline void multiply(const Product & p, int column = 0) {
    if constexpr (MAX_VECTORS > 0) {
        // A last block of one vector would be bound by its loads, so leave two.
        for (int left; (left = (p.n_column - column) / WIDTH) >= MAX_VECTORS; column += MAX_VECTORS * WIDTH) {
            if (MAX_VECTORS > 2 && left == MAX_VECTORS + 1) {
                break;
            }
            multiply_columns<WIDTH, MAX_VECTORS>(p, column);
        }
        multiply<WIDTH, MAX_VECTORS - 1>(p, column);
    }
}

} // namespace ssd::cpu
