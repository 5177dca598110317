// What a block does before it reads its keys: it stages its queries, and may first do the preparation.

#pragma once

#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/decode/cuda/rows.cuh"

namespace ssd::cuda::attention {

// Every block stores the new rows of its KV head, so that it waits for no other. They all store the same bytes.
template <int DIM> class InlinePreparation {
    using OwnHead = Head<DIM>;
    static_assert(MOST_INLINE_TOKENS * sizeof(Rotation<DIM>) <= Slot<GGML_SSD_F16, OwnHead::WIDTH>::BYTES / 2);

  public:
    // `room` is half a slot.
    SSD_DEVICE InlinePreparation(const Job & p, char * room)
        : p(p), all(p.preparation), rotations(reinterpret_cast<Rotation<DIM> *>(room)) {}

    // This reads no result of an earlier launch.
    SSD_DEVICE void fetch_weights() {
        rotator.fetch_frequency(all.rope);
        q_weights = OwnHead::weights_of(all.q());
        k_weights = OwnHead::weights_of(all.k());
    }

    // Holder i takes token i. The whole block can then read those rows.
    SSD_DEVICE void store_new_rows(const Work & work) const {
        const int n_token = p.n_seq * p.n_query, holder = OwnHead::holder(), token = lesser(holder, n_token - 1);
        OwnHead k = OwnHead::at(all.k().at(token, work.kv_head));
        const OwnHead v = OwnHead::at(all.v().at(token, work.kv_head));
        const int64_t k_row = all.stores[0].rows[token], v_row = all.stores[1].rows[token];
        rotator.fill(rotations, all.rope, 0, n_token, n_token);
        __syncthreads();
        k.prepare(all, all.k(), k_weights, rotations[token]);
        if (holder < n_token) {
            k.store(all.stores[0], k_row, work.kv_head);
            v.store(all.stores[1], v_row, work.kv_head);
        }
        __syncthreads();
    }

    SSD_DEVICE void prepare_query(OwnHead & q, int token) const {
        q.prepare(all, all.q(), q_weights, rotations[token]);
    }

  private:
    const Job & p;
    const Preparation & all;
    Rotation<DIM> * const rotations;
    Rotator<DIM> rotator;
    OwnHead q_weights{}, k_weights{};
};

// A tile's packed rows, which the block's holders take in turn. Those past its end stand for its last.
template <int TYPE, int DIM, int TEAM_WARPS> class Queries {
    using OwnHead = Head<DIM>;
    using OwnRows = Rows<TYPE, DIM, TEAM_WARPS>;
    static constexpr int HOLDERS = RING_THREADS / OwnHead::LANES, COUNT = TEAM_WARPS * TILE / OwnHead::PARTS / HOLDERS;

  public:
    // Only starts the loads.
    SSD_DEVICE Queries(const Job & p, const Work & work) : p(p), work(work), holder(OwnHead::holder()) {
        p.q.type == GGML_SSD_F32 || DIM != ring::DIM ? load(GGML_SSD_F32) // only the C API has other types
        : p.q.type == GGML_SSD_F16                   ? load(GGML_SSD_F16)
                                                     : load(GGML_SSD_BF16);
    }

    SSD_DEVICE void prepare(const InlinePreparation<DIM> & preparation) {
        SSD_UNROLL
        for (int i = 0; i < COUNT; ++i) {
            preparation.prepare_query(heads[i], work.seq * p.n_query + work.query(p, row_read(i)));
        }
    }

    SSD_DEVICE void stage(char * slot, Notes & notes) const {
        const int within = lane() % OwnHead::LANES;
        SSD_UNROLL
        for (int i = 0; i < COUNT; ++i) {
            const int row = holder + i * HOLDERS;
            const float largest = lanes_max<OwnHead::LANES>(largest_magnitude(heads[i].parts));
            SSD_UNROLL
            for (int part = 0; part < OwnHead::PARTS; ++part) {
                const RoundedRow<TYPE> rounded(heads[i].parts[part], largest);
                char * const piece = slot + OwnRows::Keys::offset(OwnRows::operand_row(row, part), within / 2);
                reinterpret_cast<uint2 *>(piece)[within % 2] = rounded.words;
                if (within == 0 && part == 0) {
                    notes.q_unit[row] = rounded.unit;
                }
            }
        }
    }

  private:
    SSD_DEVICE int row_read(int i) const { return lesser(holder + i * HOLDERS, work.n_row - 1); }

    SSD_DEVICE void load(ggml_ssd_type type) {
        SSD_UNROLL
        for (int i = 0; i < COUNT; ++i) {
            const int64_t start = offset_of(p.q, work.seq, work.query(p, row_read(i)), work.head(p, row_read(i)));
            heads[i] = OwnHead::of([&](int channel) { return load_values({p.q.data, 0, 0, type}, start + channel); });
        }
    }

    const Job & p;
    const Work & work;
    const int holder;
    OwnHead heads[COUNT];
};

} // namespace ssd::cuda::attention
