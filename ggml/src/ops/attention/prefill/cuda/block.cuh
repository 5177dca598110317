// A block of the attending kernel: its part of the problem, and its shared memory.

#pragma once

#include "arch/ptx/wgmma.cuh"
#include "arch/stage_ring.cuh"
#include "ops/attention/prefill/cuda/job.cuh"

namespace ssd::prefill_attention {

constexpr int GROUP_WARPS = 4, CONSUMER_WARPS = 2 * GROUP_WARPS;
constexpr int PRODUCER_WARPS = 2; // for K, and as many for V
constexpr int THREADS = (CONSUMER_WARPS + 2 * PRODUCER_WARPS) * WARP;

// Later rows come first, as under a causal mask they have the most keys.
struct Work {
    int split, kv_head, seq, row_tile;

    SSD_DEVICE explicit Work(const Job & p)
        : split(blockIdx.x % p.plan.n_split),
          kv_head(p.first_kv_head + blockIdx.x / p.plan.n_split % p.plan.slab_heads),
          seq(blockIdx.x / p.plan.n_split / p.plan.slab_heads % p.n_seq),
          row_tile(p.plan.n_row_tile - 1 - blockIdx.x / p.plan.n_split / p.plan.slab_heads / p.n_seq) {}
};

// A tile of Q, K or V is a *panel* for each 64 channels, and a panel has a *line* of 128 bytes for each row. A line's
// eight pieces are in the order of TMA's 128-byte swizzle.
constexpr int PANEL_CHANNELS = 64, LINE_BYTES = 128, LINE_PIECES = 8;

SSD_DEVICE int piece_offset(int row, int piece) { return row * LINE_BYTES + (piece ^ row % 8) * 16; }

// What a stage of K holds. The one after the last holds nothing.
struct KeyTile {
    static constexpr int END = -1;

    int number;
    int is_mixed;
};

// What a row needs only for a mixed tile. Registers are too few to hold it.
struct MaskRow {
    int seq, query;
    float slope;
};

template <int DIM> struct Stages {
    static constexpr int KEYS = tile_keys(DIM), PANELS = DIM / PANEL_CHANNELS, N_STAGE = DIM > 128 ? 2 : 3;
    static constexpr int QUERY_PANEL_BYTES = TILE_ROWS * LINE_BYTES, PANEL_BYTES = KEYS * LINE_BYTES;
    static constexpr int STAGE_BYTES = PANELS * PANEL_BYTES, RING_BYTES = N_STAGE * STAGE_BYTES;
    static constexpr int RINGS = PANELS * QUERY_PANEL_BYTES, BARRIERS = RINGS + 2 * RING_BYTES;
    static constexpr int KEY_TILES = BARRIERS + 2 * N_STAGE * 16;
    static constexpr int MASK_ROWS = KEY_TILES + N_STAGE * sizeof(KeyTile);
    static constexpr int BYTES = MASK_ROWS + TILE_ROWS * sizeof(MaskRow);

    using Ring = StageRing<STAGE_BYTES>;

    SSD_DEVICE static char * queries() { return ptx::swizzled_shared(); }
    SSD_DEVICE static Ring ring(bool is_v) {
        return Ring(queries() + RINGS + is_v * RING_BYTES, N_STAGE, queries() + BARRIERS + is_v * N_STAGE * 16);
    }
    SSD_DEVICE static MaskRow * mask_rows() { return reinterpret_cast<MaskRow *>(queries() + MASK_ROWS); }
    SSD_DEVICE static KeyTile & key_tile(const Ring & keys) {
        return reinterpret_cast<KeyTile *>(queries() + KEY_TILES)[keys.number()];
    }
};

} // namespace ssd::prefill_attention
