// Integer helpers for host and device code alike.

#pragma once

#include "ggml-ssd.h"

#include <cstdint>

#ifdef __CUDACC__
#define SSD_ANYWHERE __host__ __device__ __forceinline__
#else
#define SSD_ANYWHERE inline
#endif

namespace ssd {

template <class T> SSD_ANYWHERE constexpr T lesser(T a, T b) { return b < a ? b : a; }
template <class T> SSD_ANYWHERE constexpr T greater(T a, T b) { return a < b ? b : a; }
template <class T> SSD_ANYWHERE constexpr T ceil_div(T a, int b) { return a / b + (a % b > 0); }
template <class T> SSD_ANYWHERE constexpr T round_up(T a, int b) { return ceil_div(a, b) * b; }

// Of things that are dealt out in runs, the first `n_longer` have one more.
struct Shares {
    int least, n_longer;

    SSD_ANYWHERE static Shares of(int n_thing, int n_share) {
        const int least = unsigned(n_thing) / n_share;
        return {least, n_thing - least * n_share};
    }
    SSD_ANYWHERE int first(int share) const { return share * least + lesser(share, n_longer); }
    SSD_ANYWHERE int count(int share) const { return least + (share < n_longer); }
};

SSD_ANYWHERE bool is_aligned(const void * pointer, int bytes) { return uintptr_t(pointer) % bytes == 0; }

// Of F32, F16 or BF16.
SSD_ANYWHERE constexpr int type_size(int type) { return type == GGML_SSD_F32 ? 4 : 2; }

} // namespace ssd
