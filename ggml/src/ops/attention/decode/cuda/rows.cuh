// One warp's 16 rows as they attend to keys, with a running softmax in registers.
//
// Heads of 256 need no more registers than those of 128, as the warp then has only 8 packed rows. Its rows g and g + 8
// are the two parts of one, and have the same logits.

#pragma once

#include "ops/attention/decode/cuda/keys.cuh"
#include "ops/attention/decode/cuda/softmax.cuh"

#include <cfloat>

namespace ssd::cuda::attention {

// Of each slot's keys, the warp takes KEY_TILES times 16.
template <int TYPE, int DIM, int KEY_TILES> class Rows {
  public:
    using Keys = Slot<TYPE, part_channels(DIM)>;
    using Dots = Tile[KEY_TILES][1];
    static constexpr int STEPS = Keys::STEPS, PARTS = count_parts(DIM);

    // Where a part of a packed row lies in the operand.
    SSD_DEVICE static int operand_row(int row, int part) {
        return PARTS > 1 ? row / 8 * TILE + 8 * part + row % 8 : row;
    }

    SSD_DEVICE Rows(const Job & p, const Work & work, const Notes & notes, Keys queries, int first_row) : p(p) {
        SSD_UNROLL
        for (int step = 0; step < STEPS; ++step) {
            queries.load(q[0][step], first_row, step);
        }
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const int row = first_row / PARTS + lane_row() + (PARTS > 1 ? 0 : 8 * r);
            const int query = work.query(p, row), head = work.head(p, row);
            seen[r] = row < work.n_row ? work.seen_by(p, query) : Span{};
            mask[r] = work.mask_row(p, query, head) + tile_column(0);
            slope[r] = fmaxf(alibi_slope(p, head) * LOG2_E, FLT_MIN); // so that -inf stays -inf
            factor[r] = notes.q_unit[row] * logit_scale(p);
        }
    }

    // With one part of the keys from row `first` of the slot. Only that part's own rows gain anything of use, so the
    // others copy them.
    SSD_DEVICE void add_dots(Dots & dots, Keys keys, int first, int part) const {
        SSD_UNROLL
        for (int i = 0; i < STEPS * KEY_TILES; ++i) {
            keys.add_dots(dots[i % KEY_TILES], q, first + i % KEY_TILES * TILE, i / KEY_TILES);
        }
        SSD_UNROLL
        for (int t = 0; PARTS > 1 && t < KEY_TILES; ++t) {
            dots[t][0].set_row(1 - part, dots[t][0].row(part));
        }
    }

    // Those keys have the numbers from `first_key` and the `bits`. It turns their dots into logits.
    SSD_DEVICE void weigh(Dots & logits, int first_key, const KeyBits * bits) {
        SSD_UNROLL
        for (int t = 0; t < KEY_TILES; ++t) {
            logits[t][0] = to_logits(logits[t][0], first_key + t * TILE, bits[t]);
        }

        float origin[2], kept[2];
        bool must_scale = false;
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            float higher = top[r];
            SSD_UNROLL
            for (int i = 0; i < 4 * KEY_TILES; ++i) {
                higher = fmaxf(higher, logits[i / 4][0](r, i % 4));
            }
            higher = row_max(higher);
            origin[r] = origin_of(higher);
            kept[r] = ptx::exp2(top[r] - origin[r]);
            must_scale |= higher != top[r];
            top[r] = higher;
            total[r] *= kept[r];
        }
        // After the first keys a new maximum is rare.
        if (__any_sync(ALL_LANES, must_scale)) {
            SSD_UNROLL
            for (int step = 0; step < STEPS; ++step) {
                sums[step] = scale_rows(sums[step], kept);
            }
        }
        SSD_UNROLL
        for (int t = 0; t < KEY_TILES; ++t) {
            const Tile w = make_tile([&](int r, int j) { return ptx::exp2(logits[t][0](r, j) - origin[r]); });
            SSD_UNROLL
            for (int word = 0; word < 4; ++word) {
                total[word % 2] += w.v[2 * word] + w.v[2 * word + 1];
                weights[t][word] = round_pair<TYPE>(w.v[2 * word] * WEIGHT_RANGE, w.v[2 * word + 1] * WEIGHT_RANGE);
            }
        }
    }

    // For the keys that were last weighed.
    SSD_DEVICE void add_values(Keys values, int first, int part) {
        SSD_UNROLL
        for (int t = 0; t < KEY_TILES; ++t) {
            const auto word = [&](int i) { return PARTS == 1 || i % 2 == part ? weights[t][i] : 0; };
            const uint32_t of_part[4] = {word(0), word(1), word(2), word(3)};
            SSD_UNROLL
            for (int step = 0; step < STEPS; ++step) {
                values.add_weighted(sums[step], of_part, first + t * TILE, step);
            }
        }
    }

    // As 16 states.
    SSD_DEVICE void store(float * states) const {
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            float * state = states + (lane_row() + 8 * r) * SOFTMAX_FLOATS;
            SSD_UNROLL
            for (int i = 0; i < 2 * STEPS; ++i) {
                const int step = i / 2, j = i % 2 * 2;
                *reinterpret_cast<float2 *>(state + step * TILE + tile_column(j)) = {
                    sums[step](r, j) / WEIGHT_RANGE, sums[step](r, j + 1) / WEIGHT_RANGE};
            }
            const float all = row_sum(total[r]);
            if (lane() % 4 == 0) {
                state[SoftmaxState::TOP] = top[r];
                state[SoftmaxState::TOTAL] = all;
            }
        }
    }

  private:
    SSD_DEVICE Tile to_logits(const Tile & dots, int first_key, KeyBits keys) const {
        unsigned bits[2];
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            const unsigned in_span = first_bits(seen[r].end - first_key) & ~first_bits(seen[r].begin - first_key);
            bits[r] = (keys.is_loaded & in_span) >> tile_column(0);
        }
        const auto is_seen = [&](int r, int j) { return bits[r] >> column_step(j) & 1; };
        Tile logits = scale_rows(dots, factor);
        if (p.soft_cap != 0) {
            logits = make_tile([&](int r, int j) { return capped(p, logits(r, j)); });
        }
        if (keys.is_biased) {
            logits = make_tile([&](int r, int j) {
                const uint16_t added = is_seen(r, j) ? (mask[r] + first_key)[column_step(j)] : 0;
                return fmaf(widen(added, GGML_SSD_F16), slope[r], logits(r, j));
            });
        }
        return make_tile([&](int r, int j) { return is_seen(r, j) ? logits(r, j) : -INFINITY; });
    }

    const Job & p;
    uint32_t q[1][STEPS][4];
    Span seen[2];
    const uint16_t * mask[2];
    float slope[2], factor[2];

    float top[2] = {-INFINITY, -INFINITY};
    float total[2] = {}; // over this lane's columns
    uint32_t weights[KEY_TILES][4];
    Tile sums[STEPS] = {};
};

} // namespace ssd::cuda::attention
