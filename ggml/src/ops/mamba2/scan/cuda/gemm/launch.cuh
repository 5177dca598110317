// What the gemm path's kernels are given. ops/scan/layouts.h gives the shape of each array.

#pragma once

#include "arch/tiles.cuh"
#include "ops/mamba2/scan/chunks.h"
#include "ops/mamba2/scan/layouts.h"

namespace ssd::cuda::gemm {

using namespace ssd::gemm;

constexpr int CHUNK_TILES = CHUNK / TILE;
constexpr int MAX_WARPS = 8;

struct Launch {
    ScanProblem problem;
    Chunking chunking;
    Segment segment;
    Layout layout;
    char * scratch;

    template <class T> SSD_ANYWHERE T * at(int64_t offset) const { return reinterpret_cast<T *>(scratch + offset); }

    // The chunk at `index` in the segment, unless that is a gap in the numbers.
    SSD_DEVICE bool find(int index, Sequence & seq, Chunk & chunk) const {
        seq = chunking.owner(segment.begin + index);
        const int c = segment.begin + index - seq.first_chunk;
        chunk = seq.chunk(c);
        return c >= 0 && c < seq.n_chunk;
    }
};

// Writes the first TERMS of the F16 values whose sum is `value`.
template <int TERMS> SSD_DEVICE void store_terms(__half * to, int64_t term_stride, float value) {
    SSD_UNROLL
    for (int term = 0; term < TERMS; ++term) {
        const __half rounded = __float2half_rn(value);
        to[term * term_stride] = rounded;
        value -= __half2float(rounded);
    }
}

} // namespace ssd::cuda::gemm
