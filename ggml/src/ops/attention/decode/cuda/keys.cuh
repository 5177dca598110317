// How a block finds its keys in the cache.

#pragma once

#include "arch/ring.cuh"
#include "ops/attention/decode/cuda/softmax.cuh"
#include "ops/attention/decode/cuda/work.cuh"

namespace ssd::cuda::attention {

// A bit for each of 16 keys.
struct alignas(4) KeyBits {
    uint16_t is_loaded;
    uint16_t is_biased; // loaded, and the mask may be other than 0 for some row
};

// What lies after the ring's slots.
struct Notes {
    static constexpr int TILES = ring::MANY_SLOTS / 2 + 2; // of keys, from the one in use to the last one loaded

    float q_unit[WIDEST_TILE];
    KeyBits keys[TILES][ring::WARPS];
};

static_assert(sizeof(Notes) <= ring::EXTRA_BYTES);

// Where a key lies in the cache. Without a table, a sequence is one page.
struct Place {
    int page = -1, token = 0;

    SSD_DEVICE explicit Place(int page = -1) : page(page) {}
    SSD_DEVICE Place(const Job & p, const Work & work, int key) {
        if (key < work.end) {
            page =
                p.page_table ? __ldcg(p.page_table + int64_t(work.seq) * p.table_pitch + key / p.page_keys) : work.seq;
            token = p.page_table ? key % p.page_keys : key;
        }
    }

    SSD_DEVICE bool exists(const Job & p) const { return unsigned(page) < unsigned(p.page_table ? p.n_page : p.n_seq); }

    SSD_DEVICE const char * in(const ggml_ssd_heads & cache, const Work & work) const {
        return static_cast<const char *>(cache.data) + 2 * offset_of(cache, page, token, work.kv_head);
    }
};

template <int DIM> SSD_DEVICE void prefetch_head(const char * head) {
    SSD_UNROLL
    for (int line = 0; line < 2 * DIM; line += 128) {
        ptx::prefetch(head + line);
    }
}

// Has L2 fetch the block's first tile while the previous launch ends. That launch may still be writing the lengths, the
// table or the cache, which can only waste the effort.
template <int DIM> SSD_DEVICE void prefetch_keys(const Job & p, const Work & work) {
    constexpr int LINE_KEYS = 64; // of the mask
    const int key = work.start + threadIdx.x % ring::SLOT_ROWS;
    if (const Place place(p, work, key); place.exists(p)) {
        prefetch_head<DIM>(threadIdx.x < ring::SLOT_ROWS ? place.in(p.k, work) : place.in(p.v, work));
        if (const int query = work.first_query + threadIdx.x % LINE_KEYS; p.mask.data && query <= work.last_query) {
            ptx::prefetch(work.mask_row(p, query, 0) + key);
        }
    }
}

// The ring's items are the K of 128 keys, their V, the K of the next 128, and so on, with an item for each part. A key
// that no row of the block can see is not read. Lanes i and i + 16 look up the warp's key i, one tile early.
template <int TYPE, int DIM, class Cache> class KeyLoader {
    static constexpr int PARTS = count_parts(DIM);

  public:
    SSD_DEVICE KeyLoader(const Job & p, const Work & work, Notes & notes, Cache cache)
        : p(p), work(work), notes(notes), cache(cache) {
        look_up(0);
    }

    SSD_DEVICE void load(Slot<TYPE, part_channels(DIM)> slot) {
        const int tile = item / (2 * PARTS), part = item % PARTS;
        const bool is_v = item / PARTS % 2;
        if (!work.has_tile(tile)) {
            return;
        }
        uintptr_t own = is_v ? value : key;
        if (item++ % (2 * PARTS) == 0) {
            note_keys(tile);
            const Place found = place.exists(p) ? place : Place(0);
            own = uintptr_t(found.in(p.k, work));
            key = PARTS > 1 ? own : 0;
            value = uintptr_t(found.in(p.v, work));
            look_up(tile + 1);
        }
        own += part * cache.bytes_of(ring::DIM, is_v);
        cache.copy(slot, is_v, wanted,
                   [&](int i) { return reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, own, i)); });
    }

  private:
    static constexpr int MASK_BATCH = 4; // queries that a lane reads at once

    SSD_DEVICE int own_key(int tile) const { return work.first_key(tile) + threadIdx.x / WARP * TILE + lane() % TILE; }

    SSD_DEVICE bool has_shared_mask() const { return p.mask.data && p.mask.n_head == 1; }

    SSD_DEVICE void read_mask(int number, int first_query) {
        const uint16_t * column = work.mask_row(p, 0, 0) + lesser(number, work.end - 1);
        SSD_UNROLL
        for (int i = 0; i < MASK_BATCH; ++i) {
            masks[i] = column[lesser(first_query + lane() / TILE + 2 * i, work.last_query) * p.mask.stride_query];
        }
    }

    // Only starts the loads.
    SSD_DEVICE void look_up(int tile) {
        place = Place(p, work, own_key(tile));
        if (has_shared_mask() && work.has_tile(0)) {
            read_mask(own_key(tile), work.first_query);
        }
    }

    SSD_DEVICE void note_keys(int tile) {
        bool is_seen = !has_shared_mask(), is_biased = is_seen && p.mask.data;
        for (int query = work.first_query; has_shared_mask();) {
            SSD_UNROLL
            for (int i = 0; i < MASK_BATCH; ++i) {
                is_seen |= masks[i] != HIDDEN;
                is_biased |= masks[i] != 0;
            }
            if ((query += 2 * MASK_BATCH) > work.last_query) {
                break;
            }
            read_mask(own_key(tile), query);
        }
        const auto of_either_lane = [](bool flag) {
            const unsigned votes = __ballot_sync(ALL_LANES, flag);
            return uint16_t(votes | votes >> TILE);
        };
        wanted = of_either_lane(is_seen && place.exists(p));
        const KeyBits bits{wanted, uint16_t(wanted & of_either_lane(is_biased))};
        if (lane() == 0) {
            notes.keys[tile % Notes::TILES][threadIdx.x / WARP] = bits;
        }
    }

    const Job & p;
    const Work & work;
    Notes & notes;
    const Cache cache;
    unsigned item = 0;
    Place place; // these two are of the next tile
    uint32_t masks[MASK_BATCH] = {};
    uint16_t wanted = 0; // and these of the one being loaded
    uintptr_t key = 0, value = 0;
};

} // namespace ssd::cuda::attention
