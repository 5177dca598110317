// 16 x 16 tiles in a warp's registers, and their products on mma.sync.
//
// The hardware gives lane 4g + q the rows g and g + 8 and the columns 2q, 2q + 1, 2q + 8 and 2q + 9. A product does not
// care what order an axis is in, so long as both sides agree. So those columns stand for 4q to 4q + 3 everywhere, and a
// lane moves its part of a row as one float4. Where rows are tokens they are in the same order: see token_of_row().

#pragma once

#include "arch/ptx/mma.cuh"
#include "arch/tile_size.h"
#include "runtime/arithmetic.h"

#include <cuda_fp16.h>

#define SSD_DEVICE __device__ __forceinline__
#define SSD_UNROLL _Pragma("unroll")

namespace ssd::cuda {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = ~0u;
constexpr int OPERAND_TILE_BYTES = TILE_SIZE * 2;

// Whether this architecture's code has cp.async, and the kernels on mma.sync for operands of a type, which need it.
#if __CUDA_ARCH__ >= 800
constexpr bool HAS_ASYNC_COPIES = true;
#else
constexpr bool HAS_ASYNC_COPIES = false;
#endif
template <int TYPE> constexpr bool HAS_MMA = HAS_ASYNC_COPIES && (TYPE != GGML_SSD_E4M3 || ptx::HAS_FP8);

// sums[16 x 8] += a b, with operands in F16, BF16 or E4M3.
template <int TYPE> SSD_DEVICE void mma_of(float * sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (TYPE == GGML_SSD_F16) {
        ptx::mma(sums, a, b0, b1);
    } else if constexpr (TYPE == GGML_SSD_BF16) {
        ptx::mma_bf16(sums, a, b0, b1);
    } else {
        ptx::mma_fp8(sums, a, b0, b1);
    }
}

SSD_DEVICE int lane() { return threadIdx.x % WARP; }
SSD_DEVICE int warp() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); } // known to be uniform
SSD_DEVICE int lane_row() { return lane() / 4; }                                // g
SSD_DEVICE int lane_column() { return lane() % 4 * 4; }                         // 4q

// For a whole warp. ptxas moves arithmetic behind the wait for the launch before, but not that of a shuffle's operand.
template <class T> SSD_DEVICE T computed_here(T value) { return __shfl_sync(ALL_LANES, value, lane()); }
template <class T> SSD_DEVICE T * computed_here(T * pointer) {
    return reinterpret_cast<T *>(computed_here(reinterpret_cast<uintptr_t>(pointer)));
}

SSD_DEVICE char * dynamic_shared() {
    extern __shared__ __align__(128) char shared[];
    return shared;
}

// Of this lane's row r, 0 or 1.
SSD_DEVICE int token_of_row(int r) { return lane_row() / 2 * 4 + lane_row() % 2 + 2 * r; }

// Over the four lanes that share a row.
SSD_DEVICE float row_max(float v) {
    v = fmaxf(v, __shfl_xor_sync(ALL_LANES, v, 1));
    return fmaxf(v, __shfl_xor_sync(ALL_LANES, v, 2));
}

SSD_DEVICE float row_sum(float v) {
    v += __shfl_xor_sync(ALL_LANES, v, 1);
    return v + __shfl_xor_sync(ALL_LANES, v, 2);
}

// Four consecutive floats.
struct alignas(16) Quad {
    float v[4];

    SSD_DEVICE float operator[](int j) const { return v[j]; }
    SSD_DEVICE static Quad at(const float * aligned) { return *reinterpret_cast<const Quad *>(aligned); }
    SSD_DEVICE void store(float * aligned) const { *reinterpret_cast<Quad *>(aligned) = *this; }
};

template <class F> SSD_DEVICE Quad make_quad(F f) { return {{f(0), f(1), f(2), f(3)}}; }

// Of a thread's i-th quad, where a block's threads take those of a row in turn.
SSD_DEVICE int quad_column(int i) { return int(i * blockDim.x + threadIdx.x) * 4; }

// F32 values, in the order of two 16 x 8 accumulators.
struct Tile {
    float v[8];

    SSD_DEVICE float & operator()(int r, int j) { return v[j / 2 * 4 + 2 * r + j % 2]; }
    SSD_DEVICE float operator()(int r, int j) const { return v[j / 2 * 4 + 2 * r + j % 2]; }
    SSD_DEVICE Quad row(int r) const { return {{(*this)(r, 0), (*this)(r, 1), (*this)(r, 2), (*this)(r, 3)}}; }

    SSD_DEVICE void set_row(int r, const Quad & values) {
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            (*this)(r, j) = values[j];
        }
    }
};

// The tile of f(r, j), for this lane's rows r and columns j.
template <class F> SSD_DEVICE Tile make_tile(F f) {
    Tile tile;
    SSD_UNROLL
    for (int i = 0; i < 8; ++i) {
        tile(i / 4, i % 4) = f(i / 4, i % 4);
    }
    return tile;
}

SSD_DEVICE Tile scale_rows(const Tile & tile, const float (&factor)[2]) {
    return make_tile([&](int r, int j) { return tile(r, j) * factor[r]; });
}

SSD_DEVICE Tile scale_columns(const Tile & tile, const float * factors) {
    const Quad factor = Quad::at(factors + lane_column());
    return make_tile([&](int r, int j) { return tile(r, j) * factor[j]; });
}

// Over row r of tiles that lie side by side.
template <int N> SSD_DEVICE float max_magnitude(const Tile (&tiles)[N], int r) {
    float most[4] = {};
    SSD_UNROLL
    for (int i = 0; i < 4 * N; ++i) {
        most[i % 4] = fmaxf(most[i % 4], fabsf(tiles[i / 4](r, i % 4)));
    }
    return row_max(fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3])));
}

template <int N> SSD_DEVICE float sum_of_magnitudes(const Tile (&tiles)[N], int r) {
    float sum[4] = {};
    SSD_UNROLL
    for (int i = 0; i < 4 * N; ++i) {
        sum[i % 4] += fabsf(tiles[i / 4](r, i % 4));
    }
    return row_sum((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

// A tile rounded to the sum of TERMS F16 values. Word 2h + r holds row r, columns 2h and 2h + 1.
template <int TERMS> struct Fragment {
    uint32_t word[TERMS][4];

    Fragment() = default;

    SSD_DEVICE explicit Fragment(const Tile & tile) {
        SSD_UNROLL
        for (int w = 0; w < 4; ++w) {
            float2 rest = {tile.v[2 * w], tile.v[2 * w + 1]};
            SSD_UNROLL
            for (int term = 0; term < TERMS; ++term) {
                const __half2 rounded = __float22half2_rn(rest);
                memcpy(&word[term][w], &rounded, sizeof rounded);
                rest = {rest.x - __low2float(rounded), rest.y - __high2float(rounded)};
            }
        }
    }

    // A right-hand operand lies in memory as four 8 x 8 matrices of 128 bytes, ordered by half of n, then half of k.
    // Each has a row for each n. Its terms lie `term_bytes` apart. Here the tile's rows are n.
    SSD_DEVICE void store_operand(char * to, int term_bytes) const {
        SSD_UNROLL
        for (int i = 0; i < 4 * TERMS; ++i) {
            slot(to + i / 4 * term_bytes, i % 4) = word[i / 4][i % 2 * 2 + i % 4 / 2];
        }
    }

    // Here they are k.
    SSD_DEVICE void store_operand_transposed(char * to, int term_bytes) const {
        SSD_UNROLL
        for (int i = 0; i < 4 * TERMS; ++i) {
            slot(to + i / 4 * term_bytes, i % 4) = ptx::transpose_matrix(word[i / 4][i % 4]);
        }
    }

  private:
    SSD_DEVICE static uint32_t & slot(char * tile, int matrix) {
        return reinterpret_cast<uint32_t *>(tile)[matrix * WARP + lane()];
    }
};

// sum += a b, for the operand b at a shared address. The product of two low terms is left out.
template <int TERMS> SSD_DEVICE void multiply_add(Tile & sum, const Fragment<TERMS> & a, uint32_t b, int term_bytes) {
    SSD_UNROLL
    for (int b_term = TERMS - 1; b_term >= 0; --b_term) {
        uint32_t m[4];
        ptx::load_matrices(m, b + b_term * term_bytes + lane() * 16);
        SSD_UNROLL
        for (int a_term = TERMS - 1 - b_term; a_term >= 0; --a_term) {
            ptx::mma(sum.v, a.word[a_term], m[0], m[1]);
            ptx::mma(sum.v + 4, a.word[a_term], m[2], m[3]);
        }
    }
}

// Of N x N tiles, those with source <= target are stored, by source and then by target.
template <int N> SSD_DEVICE constexpr int causal_index(int source, int target) {
    return source * N - source * (source + 1) / 2 + target;
}

struct CausalTile {
    int source, target;
};

template <int N> SSD_DEVICE CausalTile causal_tile(int index) {
    int source = 0;
    SSD_UNROLL
    for (int s = 1; s < N; ++s) {
        source += index >= causal_index<N>(s, s);
    }
    return {source, index - causal_index<N>(source, 0)};
}

SSD_DEVICE float2 from_bf16(uint32_t pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

} // namespace ssd::cuda
