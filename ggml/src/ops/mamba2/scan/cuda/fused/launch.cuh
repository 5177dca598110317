// What the fused path's two kernels are given.

#pragma once

#include "ops/mamba2/scan/chunks.h"
#include "ops/mamba2/scan/cuda/fused/maps.h"
#include "ops/mamba2/scan/layouts.h"
#include "ops/mamba2/scan/plan.h"

#include <cuda_runtime.h>

namespace ssd::cuda::fused {

using namespace ssd::fused;

constexpr int CHUNK_TILES = CHUNK / TILE;

struct Launch {
    ScanProblem problem;
    Chunking chunking;
    Segment segment;
    FusedShape shape;
    char * records;        // [chunk of the segment][group]
    bool plain_x, plain_y; // see is_plain()
    int n_history_item;    // pieces of a mixer's history, which the first segment stages
    int * flags;           // one for each of those and each record, where the plan has preparers

    SSD_ANYWHERE char * record(int chunk_number, int group, int record_bytes) const {
        return records + (int64_t(chunk_number - segment.begin) * problem.n_group + group) * record_bytes;
    }
};

} // namespace ssd::cuda::fused
