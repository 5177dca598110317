// A warp's 16 rows as they attend, with a running softmax in registers. The consumers put these steps in order.
//
// In wgmma's sums, a thread's value 4n + 2r + j is its row r, and the column 8n + 2q + j.

#pragma once

#include "arch/ptx/copy.cuh"
#include "arch/ptx/wgmma.cuh"
#include "arch/scales.cuh"
#include "ops/attention/prefill/cuda/block.cuh"

namespace ssd::prefill_attention {

template <int DIM> class Rows {
  protected:
    using Memory = Stages<DIM>;
    using SoftmaxState = cuda::attention::SoftmaxState;
    static constexpr float LOG2_E = cuda::attention::LOG2_E;
    static constexpr int KEYS = Memory::KEYS, PARTS = count_parts(Memory::SUMMED), WIDTH = part_channels(DIM);
    static constexpr float QUERY_RANGE = 0x1p13f;
    static constexpr float LOG2_TOP_WEIGHT = 15; // keeps small weights from vanishing in F16

    SSD_DEVICE Rows(const Job & p, int warp) : p(p), warp(warp) {}

    struct Row {
        int query, head;
        bool exists; // if not, it stands for the last one
    };

    SSD_DEVICE int group() const { return warp / GROUP_WARPS; }
    SSD_DEVICE int own_row(int r) const {
        return (is_latent(DIM) ? warp % GROUP_WARPS : warp) * TILE + lane_row() + 8 * r;
    }
    SSD_DEVICE static int column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

    SSD_DEVICE Row row_of(const Work & work, int r) const {
        const int wanted = work.row_tile * Memory::ROWS + own_row(r), row = lesser(wanted, p.packed_rows() - 1);
        return {row / p.group(), work.kv_head * p.group() + row % p.group(), row == wanted};
    }

    SSD_DEVICE void await_turn() const { ptx::named_wait(1 + group(), CONSUMER_WARPS * WARP); }
    SSD_DEVICE void pass_turn() const { ptx::named_arrive(2 - group(), CONSUMER_WARPS * WARP); }

    // Each row gets a scale of its own, and the sign of the problem's. Of a row's pieces, a lane has every fourth.
    // Returns the row's `factor`.
    SSD_DEVICE float stage_query(const Work & work, int r) const {
        constexpr int N_PIECE = DIM / 32;
        const Row row = row_of(work, r);
        const float * const from = static_cast<const float *>(p.q.data) + offset_of(p.q, work.seq, row.query, row.head);
        Quad q[2 * N_PIECE];
        float most = 0;
        SSD_UNROLL
        for (int i = 0; i < 2 * N_PIECE; ++i) {
            q[i] = Quad::at(from + i / 2 * 32 + lane() % 4 * 8 + i % 2 * 4);
            most = fmaxf(fmaxf(most, fmaxf(fabsf(q[i][0]), fabsf(q[i][1]))), fmaxf(fabsf(q[i][2]), fabsf(q[i][3])));
        }
        for (int line = lane() % 4; has_gate() && p.plan.n_split == 1 && line < N_PIECE; line += 4) {
            ptx::prefetch(gate_row(work, row) + 32 * line);
        }
        const Scale scale(row_max(most));
        const float by = copysignf(scale.inverse() * QUERY_RANGE, p.scale);
        const auto pair = [&](int i, int j) { return round_pair<GGML_SSD_F16>(q[i][j] * by, q[i][j + 1] * by); };
        SSD_UNROLL
        for (int i = 0; i < N_PIECE; ++i) {
            *reinterpret_cast<uint4 *>(Memory::queries() + i / 2 * Memory::QUERY_PANEL_BYTES +
                                       piece_offset(own_row(r), i % 2 * 4 + lane() % 4)) = {
                pair(2 * i, 0), pair(2 * i, 2), pair(2 * i + 1, 0), pair(2 * i + 1, 2)};
        }
        if (lane() % 4 == 0) {
            Memory::mask_rows()[own_row(r)] = {work.seq % p.mask.n_seq, row.query,
                                               cuda::attention::alibi_slope(p, row.head) * LOG2_E};
        }
        return scale.value() / QUERY_RANGE * fabsf(cuda::attention::logit_scale(p));
    }

    SSD_DEVICE KeyTile next_tile(const typename Memory::template Ring<0> & ring) const {
        ring.await_full();
        const KeyTile tile = Memory::key_tile(ring.number());
        return {__shfl_sync(ALL_LANES, tile.number, 0), __shfl_sync(ALL_LANES, tile.is_mixed, 0)};
    }

    // With the channels in the ring's stage. Only those in ring 1 add to the logits.
    template <int RING> SSD_DEVICE void multiply_keys(const typename Memory::template Ring<RING> & ring) {
        const uint64_t left = ptx::wgmma_swizzled_descriptor(
            ptx::shared_address(Memory::queries()) + (is_latent(DIM) ? 0 : group() * GROUP_WARPS * TILE * LINE_BYTES));
        const uint64_t right = ptx::wgmma_swizzled_descriptor(ring.address());
        const auto step_of = [](int k, int panel, int panel_bytes) { return panel * (panel_bytes / 16) + k % 4 * 2; };
        const auto left_of = [&](int k) {
            return left +
                   step_of(k, Memory::template head_panel<RING>(ring.number(), k / 4), Memory::QUERY_PANEL_BYTES);
        };
        ptx::pin(logits);
        ptx::wgmma_fence();
        ptx::wgmma_shared<RING == 1>(logits, left_of(0), right);
        SSD_UNROLL
        for (int k = 1; k < Memory::template PANELS<RING> * PANEL_CHANNELS / TILE; ++k) {
            ptx::wgmma_shared<true>(logits, left_of(k), right + step_of(k, k / 4, Memory::PANEL_BYTES));
        }
        ptx::wgmma_commit();
    }

    SSD_DEVICE void multiply_values(uint32_t stage) {
        const uint64_t right = ptx::wgmma_transposed_descriptor(stage, Memory::PANEL_BYTES);
        ptx::wgmma_fence();
        SSD_UNROLL
        for (int i = 0; i < KEYS / TILE * PARTS; ++i) {
            const int k = i / PARTS, part = i % PARTS;
            const int bytes = k * TILE * LINE_BYTES + part * WIDTH / PANEL_CHANNELS * Memory::PANEL_BYTES;
            ptx::wgmma_transposed(sums[part], weights[k], right + bytes / 16);
        }
        ptx::wgmma_commit();
    }

    SSD_DEVICE void pin_sums() {
        SSD_UNROLL
        for (int part = 0; part < PARTS; ++part) {
            ptx::pin(sums[part]);
        }
    }

    // cap tanh(x) is cap - 2 cap / (1 + e^2x).
    SSD_DEVICE void apply_cap(float (&unit)[2]) {
        const float cap = fabsf(p.soft_cap) * LOG2_E;
        SSD_UNROLL
        for (int i = 0; i < KEYS / 2; ++i) {
            const float growth = ptx::exp2(logits[i] * (unit[i / 2 % 2] * (2 * LOG2_E)));
            logits[i] = fmaf(ptx::reciprocal(1 + growth), -2 * cap, cap);
        }
        unit[0] = unit[1] = 1;
    }

    // A key past the last one counts as hidden.
    SSD_DEVICE void apply_mask(int key_tile, float (&unit)[2]) {
        const int first_key = key_tile * KEYS + column(0), n_key = p.n_key - first_key,
                  n_read = p.mask.data ? n_key : 0;
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const MaskRow row = Memory::mask_rows()[own_row(r)];
            const uint16_t * const mask = p.mask_row(row.seq, row.query) + first_key;
            SSD_UNROLL
            for (int n = 0; n < KEYS / 8; ++n) {
                const uint32_t pair = ptx::load_word(mask + 8 * n, 8 * n < n_read);
                SSD_UNROLL
                for (int j = 0; j < 2; ++j) {
                    float & logit = logits[4 * n + 2 * r + j];
                    const float added = widen(uint16_t(pair >> 16 * j), GGML_SSD_F16);
                    logit = (8 * n + j < n_key) & (added != -INFINITY) ? fmaf(added, row.slope, logit * unit[r])
                                                                       : -INFINITY;
                }
            }
            unit[r] = 1;
        }
    }

    // Makes the weights of any tile. No product may be running, as the mask and the cap need the registers.
    SSD_DEVICE void weigh_alone(KeyTile tile) {
        float unit[2] = {factor[0], factor[1]};
        if (p.soft_cap != 0) {
            apply_cap(unit);
        }
        if (tile.is_mixed) {
            apply_mask(tile.number, unit);
        }
        weigh(unit);
        prepare_operands();
    }

    // Returns the logit whose weight is then 1.
    SSD_DEVICE float raise_top(int r, float higher) {
        const float origin = cuda::attention::origin_of(higher);
        kept[r] = ptx::exp2(top[r] - origin);
        top[r] = higher;
        return origin;
    }

    // Turns `logits`, which are in these units, into weights.
    SSD_DEVICE void weigh(const float (&unit)[2]) {
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            float most[2] = {logits[2 * r], logits[2 * r + 1]}, added[2] = {};
            SSD_UNROLL
            for (int n = 2; n < KEYS / 4; ++n) {
                most[n % 2] = fmaxf(most[n % 2], logits[n / 2 * 4 + 2 * r + n % 2]);
            }
            // Rounded up, so that no weight overflows however large the logits are.
            const float higher = fmaxf(top[r], __fmaf_ru(row_max(fmaxf(most[0], most[1])), unit[r], -LOG2_TOP_WEIGHT));
            const float origin = raise_top(r, higher);
            SSD_UNROLL
            for (int n = 0; n < KEYS / 4; ++n) {
                float & logit = logits[n / 2 * 4 + 2 * r + n % 2];
                logit = ptx::exp2(fmaf(logit, unit[r], -origin));
                added[n % 2] += logit;
            }
            total[r] = fmaf(total[r], kept[r], added[0] + added[1]);
        }
    }

    // Of the product with the values.
    SSD_DEVICE void prepare_operands() {
        SSD_UNROLL
        for (int k = 0; k < KEYS / TILE; ++k) {
            SSD_UNROLL
            for (int word = 0; word < 4; ++word) {
                weights[k][word] = round_pair<GGML_SSD_F16>(logits[8 * k + 2 * word], logits[8 * k + 2 * word + 1]);
            }
            ptx::pin(weights[k]);
        }
        rescale_sums();
    }

    // After the first keys a new maximum is rare.
    SSD_DEVICE void rescale_sums() {
        if (__any_sync(ALL_LANES, kept[0] != 1 || kept[1] != 1)) {
            SSD_UNROLL
            for (int i = 0; i < Memory::SUMMED / 2; ++i) {
                sums[i / (WIDTH / 2)][i % (WIDTH / 2)] *= kept[i / 2 % 2];
            }
        }
        pin_sums();
    }

    SSD_DEVICE bool has_gate() const { return !is_latent(DIM) && p.gate.data; }

    SSD_DEVICE const float * gate_row(const Work & work, const Row & row) const {
        return static_cast<const float *>(p.gate.data) + offset_of(p.gate, work.seq, row.query, row.head);
    }

    SSD_DEVICE static void apply_gate(float2 (&pairs)[WIDTH / 8], const float * gate) {
        SSD_UNROLL
        for (int n = 0; n < WIDTH / 8; ++n) {
            const float2 own = *reinterpret_cast<const float2 *>(gate + column(4 * n));
            pairs[n] = {pairs[n].x * sigmoid(own.x), pairs[n].y * sigmoid(own.y)};
        }
    }

    // `states` is for a plan with splits.
    SSD_DEVICE void store(float * states) const {
        const Work work(p);
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const Row row = row_of(work, r);
            SoftmaxState state{{{1}}, top[r], row_sum(total[r])}; // its sum shows what a sink does to ours
            const bool is_split = p.plan.n_split > 1;
            const int64_t output_row =
                (work.seq * p.n_query + row.query) * (is_split ? p.slab_query_heads() : p.n_head) + row.head -
                (is_split ? p.first_kv_head * p.group() : 0);
            const float inverse = is_split ? 1 : state.close(cuda::attention::sink_of(p, row.head)),
                        by = state.sum[0] * inverse;
            SSD_UNROLL
            for (int part = 0; row.exists && part < PARTS; ++part) {
                const int64_t number = output_row * count_parts(DIM) + (is_latent(DIM) ? group() * PARTS : 0) + part;
                float * const to =
                    is_split ? states + (number * p.plan.n_split + work.split) * ssd::attention::SOFTMAX_FLOATS
                             : static_cast<float *>(p.out.data) + number * WIDTH;
                float2 pairs[WIDTH / 8];
                SSD_UNROLL
                for (int n = 0; n < WIDTH / 8; ++n) {
                    pairs[n] = {sums[part][4 * n + 2 * r] * by, sums[part][4 * n + 2 * r + 1] * by};
                }
                if (has_gate() && !is_split) {
                    apply_gate(pairs, gate_row(work, row) + part * WIDTH);
                }
                SSD_UNROLL
                for (int n = 0; n < WIDTH / 8; ++n) {
                    *reinterpret_cast<float2 *>(to + column(4 * n)) = pairs[n];
                }
                if (is_split && lane() % 4 == 0) {
                    to[SoftmaxState::TOP] = state.top;
                    to[SoftmaxState::TOTAL] = state.total;
                }
            }
        }
    }

    const Job & p;
    const int warp;

    float factor[2]; // from a product to a logit, or to the cap's argument
    float top[2] = {-INFINITY, -INFINITY};
    float total[2] = {}; // over this lane's columns
    float kept[2];       // what the last tile left of the earlier weights
    float logits[KEYS / 2] = {};
    uint32_t weights[KEYS / TILE][4];
    float sums[PARTS][WIDTH / 2] = {};
};

} // namespace ssd::prefill_attention
