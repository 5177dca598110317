// Reads the mask and kv_rows, once for all the layers that share them. A block takes a tile of a sequence's keys, and
// each of its warps some of the tiles of rows.

#include "ops/attention/prefill/cuda/job.cuh"
#include "ops/attention/prefill/kernels.h"
#include "runtime/cuda/launching.h"

namespace ssd::prefill_attention {
namespace {

using cuda::attention::HIDDEN;

constexpr int WARPS = 16;
constexpr int LANE_KEYS = MOST_TILE_KEYS / WARP; // a warp apart

// Sets bit i of `seen` if one of the tile's queries sees the lane's key i.
SSD_DEVICE MaskTile classify_tile(const Job & p, int seq, int row_tile, int first_key, unsigned & seen) {
    const int first_row = row_tile * tile_rows(p.dim), n_key = lesser(p.n_key - first_key, tile_keys(p.dim));
    const int last_query = (lesser(first_row + tile_rows(p.dim), p.packed_rows()) - 1) / p.group();
    unsigned biases = n_key < tile_keys(p.dim), own = 0;
#pragma unroll 4
    for (int query = first_row / p.group(); query <= last_query; ++query) {
        const uint16_t * const mask = p.mask_row(seq % p.mask.n_seq, query) + first_key;
        SSD_UNROLL
        for (int i = 0; i < LANE_KEYS; ++i) {
            const int key = i * WARP + lane();
            const uint16_t bits = p.mask.data && key < n_key ? mask[key] : 0;
            biases |= bits & 0x7fff;
            own |= unsigned(key < n_key && bits != HIDDEN) << i;
        }
    }
    seen |= own;
    return !__any_sync(ALL_LANES, own)     ? MaskTile::EMPTY
           : __any_sync(ALL_LANES, biases) ? MaskTile::MIXED
                                           : MaskTile::FULL;
}

// For one warp.
SSD_DEVICE void list_rows(const Job & p, int seq, int key_tile, unsigned seen) {
    int first = 0;
    bool is_run = true;
    for (int i = 0; i * WARP < tile_keys(p.dim); ++i) {
        const int within = i * WARP + lane(), key = key_tile * tile_keys(p.dim) + within;
        const int named = !(seen >> i & 1) ? NO_ROW : p.page_table ? p.page_table[int64_t(seq) * p.n_key + key] : key;
        const int row = unsigned(named) < unsigned(p.cache_rows()) ? named : NO_ROW;
        p.rows(seq, key_tile)[within] = row;
        first = i == 0 ? __shfl_sync(ALL_LANES, row, 0) : first;
        is_run &= row != NO_ROW && row - within == first;
    }
    if (const bool holds = __all_sync(ALL_LANES, is_run); lane() == 0) {
        p.runs(seq)[key_tile] = holds ? first : NO_ROW;
    }
}

__global__ void __launch_bounds__(WARPS * WARP) classify_kernel(const __grid_constant__ Job p) {
    __shared__ uint8_t seen_by_warps[WARPS][WARP];
    const int key_tile = blockIdx.x, seq = blockIdx.y, own = warp();
    unsigned seen = 0;
    for (int row_tile = own; row_tile < p.plan.n_row_tile; row_tile += WARPS) {
        if (const MaskTile found = classify_tile(p, seq, row_tile, key_tile * tile_keys(p.dim), seen); lane() == 0) {
            p.mask_tiles(seq, row_tile)[key_tile] = found;
        }
    }
    seen_by_warps[own][lane()] = uint8_t(seen);
    __syncthreads();
    if (own == 0) {
        for (int other = 1; other < WARPS; ++other) {
            seen |= seen_by_warps[other][lane()];
        }
        list_rows(p, seq, key_tile, seen);
    }
}

} // namespace

void classify(const Problem & problem, const Plan & plan, void * kept, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const Grid config{dim3(plan.n_key_tile, problem.n_seq), WARPS * WARP, 0, static_cast<cudaStream_t>(stream)};
    config.run(classify_kernel, Job(problem, plan, kept));
}

} // namespace ssd::prefill_attention
