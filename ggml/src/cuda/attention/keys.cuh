// How a block finds its keys in the cache.

#pragma once

#include "cuda/attention/work.cuh"
#include "cuda/ring.cuh"

namespace ssd::cuda::attention {

constexpr uint16_t HIDDEN = 0xfc00; // -inf in F16

// What lies after the ring's slots.
struct Notes {
    static constexpr int TILES = ring::MANY_SLOTS / 2 + 1; // of keys, from the one in use to the last one loaded

    float q_unit[WIDEST_TILE];
    uint16_t is_loaded[TILES][ring::WARPS]; // a bit for each key
};

static_assert(sizeof(Notes) <= ring::EXTRA_BYTES);

// The ring's items are the K of 128 keys, their V, the K of the next 128, and so on. A key that no row of the block can
// see is not read.
template <int TYPE> class KeyLoader {
  public:
    SSD_DEVICE KeyLoader(const Job & p, const Work & work, Notes & notes) : p(p), work(work), notes(notes) {}

    SSD_DEVICE void load(Slot<TYPE> slot) {
        const int tile = item / 2, first_key = work.keys.begin + tile * ring::SLOT_ROWS;
        if (first_key >= work.keys.end) {
            return;
        }
        const bool is_k = item++ % 2 == 0;
        const uintptr_t own = is_k ? look_up(tile, first_key) : value;
        slot.copy(wanted, [&](int i) { return reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, own, i)); });
    }

  private:
    static constexpr int MASK_BATCH = 4; // queries that a lane reads at once

    // Lanes i and i + 16 find the warp's key i. Returns the address of its K.
    SSD_DEVICE uintptr_t look_up(int tile, int first_key) {
        const int key = first_key + threadIdx.x / WARP * TILE + lane() % TILE;
        int page = work.seq, token = key;
        bool exists = key < work.keys.end, is_seen = true;
        if (exists && p.page_table) {
            page = p.page_table[int64_t(work.seq) * p.table_pitch + key / p.page_keys];
            token = key % p.page_keys;
        }
        if (exists && p.mask.data && p.mask.n_head == 1) {
            is_seen = false;
            const uint16_t * column = work.mask_row(p, 0, 0) + key;
#pragma unroll 1
            for (int first = work.first_query + lane() / TILE; first <= work.last_query; first += 2 * MASK_BATCH) {
                SSD_UNROLL
                for (int i = 0; i < MASK_BATCH; ++i) {
                    is_seen |= column[lesser(first + 2 * i, work.last_query) * p.mask.stride_query] != HIDDEN;
                }
            }
        }
        exists &= !p.page_table || unsigned(page) < unsigned(p.n_page);
        const unsigned votes = __ballot_sync(ALL_LANES, exists && is_seen);
        wanted = uint16_t(votes | votes >> TILE);
        if (lane() == 0) {
            notes.is_loaded[tile % Notes::TILES][threadIdx.x / WARP] = wanted;
        }
        if (!exists) {
            page = token = 0;
        }
        value = uintptr_t(p.v.data) + 2 * offset_of(p.v, page, token, work.kv_head);
        return uintptr_t(p.k.data) + 2 * offset_of(p.k, page, token, work.kv_head);
    }

    const Job & p;
    const Work & work;
    Notes & notes;
    int item = 0;
    uint16_t wanted = 0; // of the keys that were last looked up
    uintptr_t value = 0;
};

} // namespace ssd::cuda::attention
