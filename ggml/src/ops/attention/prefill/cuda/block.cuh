// A block of the attending kernel: its part of the problem, and its shared memory.

#pragma once

#include "arch/ptx/wgmma.cuh"
#include "arch/stage_ring.cuh"
#include "ops/attention/prefill/cuda/job.cuh"

namespace ssd::prefill_attention {

constexpr int GROUP_WARPS = 4, CONSUMER_WARPS = 2 * GROUP_WARPS;
constexpr int PRODUCER_WARPS = 2; // for each of the two rings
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

// What a stage of ring 0 holds. The one after the last holds nothing, and with latent heads neither does the next.
struct KeyTile {
    static constexpr int END = -1, PAST_END = -2;

    int number;
    int is_mixed;

    SSD_DEVICE bool exists() const { return number >= 0; }
};

// What a row needs only for a mixed tile. Registers are too few to hold it.
struct MaskRow {
    int seq, query;
    float slope;
};

// What a thread hands to the one with the same rows in the other warpgroup, where the heads are latent.
struct Handover {
    uint4 weights[tile_keys(LATENT_DIM) / TILE][GROUP_WARPS * WARP];
    float4 states[GROUP_WARPS * WARP]; // each row's top, and then its total
};

// Ring 0 has K and ring 1 has V.
//
// A tile of latent keys is spread over both, and stage s is scored by warpgroup s. Ring 0 has the half of the values
// that this warpgroup sums, and any channels that are no values. Ring 1 has the other half.
template <int DIM> struct Stages {
    static constexpr int ROWS = tile_rows(DIM), KEYS = tile_keys(DIM), N_STAGE = DIM > 128 ? 2 : 3;
    static constexpr int SUMMED = is_latent(DIM) ? LATENT_DIM / 2 : DIM; // channels, by one warpgroup
    static constexpr int HEAD_PANELS = DIM / PANEL_CHANNELS, SUMMED_PANELS = SUMMED / PANEL_CHANNELS;
    static constexpr int QUERY_PANEL_BYTES = ROWS * LINE_BYTES, PANEL_BYTES = KEYS * LINE_BYTES;

    template <int RING>
    static constexpr int PANELS = is_latent(DIM) && RING == 0 ? HEAD_PANELS - SUMMED_PANELS : SUMMED_PANELS;
    template <int RING> using Ring = StageRing<PANELS<RING> * PANEL_BYTES>;

    static constexpr int RING_0 = HEAD_PANELS * QUERY_PANEL_BYTES, RING_1 = RING_0 + N_STAGE * PANELS<0> * PANEL_BYTES;
    static constexpr int HANDOVER = RING_1 + N_STAGE * PANELS<1> * PANEL_BYTES;
    static constexpr int BARRIERS = HANDOVER + (is_latent(DIM) ? sizeof(Handover) : 0);
    static constexpr int KEY_TILES = BARRIERS + 2 * N_STAGE * 16;
    static constexpr int MASK_ROWS = KEY_TILES + N_STAGE * sizeof(KeyTile);
    static constexpr int BYTES = MASK_ROWS + ROWS * sizeof(MaskRow);
    static_assert(BYTES <= 227 * 1024);

    // Which of a head's panels lies at this place in the ring's stage.
    template <int RING> SSD_DEVICE static int head_panel(int stage, int place) {
        return !is_latent(DIM) ? place : (place < SUMMED_PANELS ? stage ^ RING : 1) * SUMMED_PANELS + place;
    }

    SSD_DEVICE static char * queries() { return ptx::swizzled_shared(); }
    template <int RING> SSD_DEVICE static Ring<RING> ring() {
        return Ring<RING>(queries() + (RING ? RING_1 : RING_0), N_STAGE, queries() + BARRIERS + RING * N_STAGE * 16);
    }
    SSD_DEVICE static Handover & handover() { return *reinterpret_cast<Handover *>(queries() + HANDOVER); }
    SSD_DEVICE static MaskRow * mask_rows() { return reinterpret_cast<MaskRow *>(queries() + MASK_ROWS); }
    SSD_DEVICE static KeyTile & key_tile(int stage) {
        return reinterpret_cast<KeyTile *>(queries() + KEY_TILES)[stage];
    }
};

} // namespace ssd::prefill_attention
