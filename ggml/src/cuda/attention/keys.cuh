// Which rows and keys a block takes, and how it finds those keys in the cache.

#pragma once

#include "cuda/ring.cuh"
#include "plan/attention.h"

namespace ssd::cuda::attention {

using namespace ssd::attention;

constexpr uint16_t HIDDEN = 0xfc00; // -inf in F16

struct Span {
    int begin, end;
};

struct Work {
    int seq, kv_head, split;
    int first_row, n_row; // of the packed rows
    int first_query, last_query;
    int length;
    Span keys;

    SSD_DEVICE Work(const AttentionProblem & p, const Plan & plan) {
        // Under a causal mask a later tile of queries has more keys.
        const int per_tile = gridDim.x / plan.n_tile, block = blockIdx.x;
        const int tile = plan.longest_first ? plan.n_tile - 1 - block / per_tile : block % plan.n_tile;
        const int rest = plan.longest_first ? block % per_tile : block / plan.n_tile;
        kv_head = rest % p.n_kv_head;
        split = rest / p.n_kv_head % plan.n_split;
        seq = rest / p.n_kv_head / plan.n_split;
        first_row = tile * plan.tile_rows;
        n_row = lesser(plan.tile_rows, p.packed_rows() - first_row);
        first_query = query(p, 0);
        last_query = query(p, n_row - 1);
        length = p.lengths ? lesser(greater(p.lengths[seq], 0), p.n_key) : p.n_key;

        const int begin = seen_by(p, first_query).begin, end = seen_by(p, last_query).end;
        const int each = round_up(ceil_div(end - begin, plan.n_split), TILE);
        keys = {lesser(begin + split * each, end), lesser(begin + (split + 1) * each, end)};
    }

    SSD_DEVICE int query(const AttentionProblem & p, int row) const { return (first_row + row) / p.group(); }
    SSD_DEVICE int head(const AttentionProblem & p, int row) const {
        return kv_head * p.group() + (first_row + row) % p.group();
    }

    SSD_DEVICE Span seen_by(const AttentionProblem & p, int query) const {
        const int end = p.causal ? greater(length - p.n_query + query + 1, 0) : length;
        return {p.window ? greater(end - p.window, 0) : 0, end};
    }

    SSD_DEVICE const uint16_t * mask_row(const AttentionProblem & p, int query, int head) const {
        return static_cast<const uint16_t *>(p.mask.data) + seq % p.mask.n_seq * p.mask.stride_seq +
               head % p.mask.n_head * p.mask.stride_head + query * p.mask.stride_query;
    }
};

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
    SSD_DEVICE KeyLoader(const AttentionProblem & p, const Work & work, Notes & notes)
        : p(p), work(work), notes(notes) {}

    SSD_DEVICE void load(Slot<TYPE> slot) {
        const int tile = item / 2, first_key = work.keys.begin + tile * ring::SLOT_ROWS;
        if (first_key >= work.keys.end) {
            return;
        }
        const bool is_k = item++ % 2 == 0;
        const int64_t own = is_k ? look_up(tile, first_key) : v_offset;
        slot.copy(is_k ? p.k.data : p.v.data, [&](int i) { return __shfl_sync(ALL_LANES, own, i); });
    }

  private:
    // Lanes i and i + 16 find the warp's key i. Returns the bytes to its K, or -1.
    SSD_DEVICE int64_t look_up(int tile, int first_key) {
        const int key = first_key + threadIdx.x / WARP * TILE + lane() % TILE;
        int page = work.seq, token = key;
        bool exists = key < work.keys.end, is_seen = true;
        if (exists && p.page_table) {
            page = p.page_table[int64_t(work.seq) * ceil_div(p.n_key, p.page_size) + key / p.page_size];
            token = key % p.page_size;
        }
        if (exists && p.mask.data && p.mask.n_head == 1) {
            is_seen = false;
            for (int query = work.first_query + lane() / TILE; query <= work.last_query; query += 2) {
                is_seen |= work.mask_row(p, query, 0)[key] != HIDDEN;
            }
        }
        exists &= !p.page_table || unsigned(page) < unsigned(p.n_page);
        const unsigned votes = __ballot_sync(ALL_LANES, exists && is_seen);
        const uint16_t wanted = uint16_t(votes | votes >> TILE);
        if (lane() == 0) {
            notes.is_loaded[tile % Notes::TILES][threadIdx.x / WARP] = wanted;
        }
        const bool is_wanted = wanted >> lane() % TILE & 1;
        v_offset = is_wanted ? 2 * offset_of(p.v, page, token, work.kv_head) : -1;
        return is_wanted ? 2 * offset_of(p.k, page, token, work.kv_head) : -1;
    }

    const AttentionProblem & p;
    const Work & work;
    Notes & notes;
    int item = 0;
    int64_t v_offset = -1;
};

} // namespace ssd::cuda::attention
