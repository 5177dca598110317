// The warps that fill a ring with tiles of K or V, but for the tiles that the mask hides whole.
//
// A tile of consecutive rows comes by TMA. Any other is gathered, with zeros for the keys that no query sees, as their
// rows may hold NaN. A tile of another type than F16 is gathered too, unless it was expanded: each line gets its own 64
// channels, which become F16 in place.

#pragma once

#include "arch/ptx/copy.cuh"
#include "arch/ptx/tma.cuh"
#include "ops/attention/prefill/cuda/block.cuh"
#include "weights/formats.cuh"

namespace ssd::prefill_attention {

// Of 64 channels in the cache.
template <WeightType TYPE> constexpr int RAW_LINE_BYTES = int(weight_format(int(TYPE))->row_bytes(PANEL_CHANNELS));

template <int DIM, int RING> class Producer {
    using Memory = Stages<DIM>;
    static constexpr bool IS_V = RING == 1 && !is_latent(DIM);
    static constexpr int PANELS = Memory::template PANELS<RING>;
    static constexpr int WARP_KEYS = Memory::KEYS / PRODUCER_WARPS, LANE_KEYS = WARP_KEYS / WARP;

  public:
    // `member` is the warp's number among those with the same ring.
    SSD_DEVICE Producer(const Job & p, const void * map, int member)
        : p(p), work(p), map(map), member(member), ring(Memory::template ring<RING>()) {}

    SSD_DEVICE void run() {
        const int n_tile = p.plan.n_key_tile, n_split = p.plan.n_split;
        for (int first = work.split; first < n_tile; first += WARP * n_split) {
            const int own = first + lane() * n_split;
            const MaskTile mask = own < n_tile ? p.mask_tiles(work.seq, work.row_tile)[own] : MaskTile::EMPTY;
            const int run = p.is_expanded(IS_V)                 ? own * Memory::KEYS
                            : own < n_tile && !needs_decoding() ? p.runs(work.seq)[own]
                                                                : NO_ROW;
            const unsigned mixed = __ballot_sync(ALL_LANES, mask == MaskTile::MIXED);
            for (unsigned rest = __ballot_sync(ALL_LANES, mask != MaskTile::EMPTY); rest; rest &= rest - 1) {
                const int i = __ffs(rest) - 1;
                fetch({first + i * n_split, int(mixed >> i & 1)}, __shfl_sync(ALL_LANES, run, i));
            }
        }
        if (RING == 0) {
            mark_end(KeyTile::END);
            if (is_latent(DIM)) {
                mark_end(KeyTile::PAST_END);
            }
        }
    }

  private:
    SSD_DEVICE WeightType type() const { return p.type(IS_V); }
    SSD_DEVICE bool needs_decoding() const { return p.needs_decoding(IS_V); }
    SSD_DEVICE int cache_seq() const { return p.page_table && !p.is_expanded(IS_V) ? 0 : work.seq; }
    SSD_DEVICE int map_head() const { return work.kv_head - (p.is_expanded(IS_V) ? p.first_kv_head : 0); }
    SSD_DEVICE int head_panel(int panel) const { return Memory::template head_panel<RING>(ring.number(), panel); }

    SSD_DEVICE void claim_stage(KeyTile tile) const {
        ring.await_empty();
        if (RING == 0 && member == 0 && lane() == 0) {
            Memory::key_tile(ring.number()) = tile;
        }
    }

    SSD_DEVICE void mark_end(int number) {
        claim_stage({number, 0});
        ptx::barrier_arrive(ring.full(), lane() == 0);
        ring.advance();
    }

    SSD_DEVICE void fetch(KeyTile tile, int first_row) {
        if (first_row == NO_ROW) {
            gather(tile);
        } else {
            claim_stage(tile);
        }
        if (first_row == NO_ROW || member > 0) {
            ptx::barrier_arrive(ring.full(), lane() == 0);
        } else if (lane() == 0) {
            ptx::arrive_and_expect(ring.full(), PANELS * Memory::PANEL_BYTES);
            SSD_UNROLL
            for (int panel = 0; panel < PANELS; ++panel) {
                ptx::load_tile(ptx::shared_address(ring.stage()) + panel * Memory::PANEL_BYTES, map,
                               {head_panel(panel) * PANEL_CHANNELS, first_row, map_head()}, cache_seq(), ring.full());
            }
        }
        __syncwarp();
        ring.advance();
    }

    SSD_DEVICE int raw_line_bytes() const {
        return type() == WeightType::Q8_0   ? RAW_LINE_BYTES<WeightType::Q8_0>
               : type() == WeightType::Q4_0 ? RAW_LINE_BYTES<WeightType::Q4_0>
                                            : LINE_BYTES;
    }

    SSD_DEVICE const char * raw_line(int row, int panel) const {
        const ggml_ssd_heads & cache = IS_V ? p.v : p.k;
        return static_cast<const char *>(cache.data) +
               2 * offset_of(cache, cache_seq(), greater(row, 0), work.kv_head) + head_panel(panel) * raw_line_bytes();
    }

    SSD_DEVICE void gather(KeyTile tile) const {
        int rows[LANE_KEYS];
        SSD_UNROLL
        for (int i = 0; i < LANE_KEYS; ++i) {
            rows[i] = p.rows(work.seq, tile.number)[member * WARP_KEYS + i * WARP + lane()];
        }
        claim_stage(tile);
        char * const lines = ring.stage() + member * WARP_KEYS * LINE_BYTES;
        SSD_UNROLL
        for (int i = 0; i < LANE_KEYS; ++i) {
            copy(lines + i * WARP * LINE_BYTES, rows[i]);
        }
        ptx::copy_commit();
        ptx::copy_wait<0>();
        __syncwarp();
#pragma unroll 1
        for (int i = 0; needs_decoding() && i < LANE_KEYS * PANELS; ++i) {
            const int key = i % LANE_KEYS, panel = i / LANE_KEYS;
            char * const first = lines + key * WARP * LINE_BYTES + panel * Memory::PANEL_BYTES;
            const int within = uintptr_t(raw_line(key ? rows[LANE_KEYS - 1] : rows[0], panel)) % 16;
            type() == WeightType::Q8_0   ? expand<WeightType::Q8_0>(first, within)
            : type() == WeightType::Q4_0 ? expand<WeightType::Q4_0>(first, within)
                                         : convert(first);
        }
        ptx::proxy_fence_shared();
        __syncwarp();
    }

    // Of 32 keys, a lane has one's row. Eight lanes copy a line, as the aligned pieces that cover it.
    SSD_DEVICE void copy(char * lines, int own_row) const {
        [[maybe_unused]] constexpr int BATCH = is_latent(DIM) ? 1 : 2; // more would spill
#pragma unroll BATCH
        for (int key = lane() / LINE_PIECES; key < WARP; key += WARP / LINE_PIECES) {
            const int row = __shfl_sync(ALL_LANES, own_row, key), piece = lane() % LINE_PIECES;
            SSD_UNROLL
            for (int panel = 0; panel < PANELS; ++panel) {
                const char * const from = raw_line(row, panel);
                const int start = piece * 16 - int(uintptr_t(from) % 16);
                ptx::copy_async(ptx::shared_address(lines) + panel * Memory::PANEL_BYTES + piece_offset(key, piece),
                                from + start, row != NO_ROW && start < raw_line_bytes());
            }
        }
    }

    SSD_DEVICE static uint4 & own_piece(char * lines, int i) {
        return *reinterpret_cast<uint4 *>(lines + piece_offset(lane(), i));
    }

    // The lane's line is BF16.
    SSD_DEVICE static void convert(char * lines) {
#pragma unroll 4
        for (int i = 0; i < LINE_PIECES; ++i) {
            own_piece(lines, i) = to_f16(own_piece(lines, i));
        }
    }

    // The lane's line has two blocks, from `within` bytes on. 4 divides that.
    template <WeightType TYPE> SSD_DEVICE static void expand(char * lines, int within) {
        constexpr int N_WORD = RAW_LINE_BYTES<TYPE> / 4, N_PIECE = (N_WORD + 3) / 4;
        static_assert(4 * N_PIECE == N_WORD + 3 && LANE_KEYS <= 2);
        uint32_t words[4 * N_PIECE];
        SSD_UNROLL
        for (int i = 0; i < N_PIECE; ++i) {
            const uint4 loaded = own_piece(lines, i);
            memcpy(words + 4 * i, &loaded, sizeof loaded);
        }
        SSD_UNROLL
        for (int shift = 2; shift > 0; --shift) {
            SSD_UNROLL
            for (int i = 0; i < N_WORD + shift - 1; ++i) {
                words[i] = within & 4 * shift ? words[i + shift] : words[i];
            }
        }
        SSD_UNROLL
        for (int block = 0; block < 2; ++block) {
            const Codes<__half> c =
                decltype(format_of<TYPE>())::template decode_words<__half>(words + block * (N_WORD / 2), 2 * block);
            SSD_UNROLL
            for (int i = 0; i < 4; ++i) {
                own_piece(lines, 4 * block + i) = c.eight(i);
            }
        }
    }

    const Job & p;
    const Work work;
    const void * const map;
    const int member;
    typename Memory::template Ring<RING> ring;
};

} // namespace ssd::prefill_attention
