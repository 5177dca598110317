// One head's decays within a chunk.
//
// L_t, the running sum of log2-decays, reaches -19200, where F32 resolves only 2^-9, while a decay is exp2 of the
// difference of two of them. So each term is split into a multiple of 2^-9, whose sums are exact, and a small rest.

#pragma once

#include "arch/activations.cuh"
#include "arch/rows.cuh"
#include "ops/mamba2/scan/chunks.h"
#include "ops/mamba2/scan/layouts.h"

namespace ssd::cuda {

constexpr float LOG2_DECAY_FLOOR = -150; // of one token; 2^-150 is zero in F32

// max(x, 0) + log(1 + e), with e = exp(-|x|) and the logarithm as 2 atanh(e / (2 + e)). It has no branch.
SSD_DEVICE float softplus(float x) {
    const float e = expf(-fabsf(x));
    const float s = e * ptx::reciprocal(2 + e), s2 = s * s;
    float series = 2.0f / 15;
    SSD_UNROLL
    for (int n = 13; n > 0; n -= 2) {
        series = fmaf(series, s2, 2.0f / n);
    }
    return fmaf(s, series, fmaxf(x, 0));
}

// What a warp knows of a chunk's tokens: each lane has CHUNK / 32 consecutive ones. Padding has d = 0 and no decay.
template <int CHUNK> struct Decays {
    static constexpr int PER_LANE = CHUNK / WARP;
    static_assert(-LOG2_DECAY_FLOOR * CHUNK <= 0x1p15f, "sums of multiples of 2^-9 must fit 24 bits");

    struct Steps {
        float dt[PER_LANE];
    };

    float d[PER_LANE], coarse[PER_LANE], fine[PER_LANE];
    float coarse_total, fine_total;

    SSD_DEVICE static int token(int i) { return lane() * PER_LANE + i; }

    SSD_DEVICE static Steps load(const ScanProblem & p, const Sequence & seq, const Chunk & chunk, int head) {
        Steps steps;
        SSD_UNROLL
        for (int i = 0; i < PER_LANE; ++i) {
            steps.dt[i] =
                token(i) < chunk.n_token ? load_value(p.dt, seq.offset(p.dt, chunk.start + token(i)) + head) : 0;
        }
        return steps;
    }

    SSD_DEVICE Decays(const Steps & steps, int n_token, float A, float dt_bias) {
        constexpr float ROUNDER = 0x1.8p14f; // its last place is 2^-9
        float coarse_sum = 0, fine_sum = 0;
        SSD_UNROLL
        for (int i = 0; i < PER_LANE; ++i) {
            const float dt = steps.dt[i] + dt_bias;
            const float step = softplus(dt);
            d[i] = token(i) < n_token ? step : 0;
            const float exact = token(i) >= n_token ? 0 : d[i] * A * float(M_LOG2E);
            const float floored = exact < LOG2_DECAY_FLOOR ? LOG2_DECAY_FLOOR : exact;
            const float rounded = (floored + ROUNDER) - ROUNDER;
            coarse[i] = coarse_sum += rounded;
            fine[i] = fine_sum += floored - rounded;
        }
        coarse_total = add_earlier_lanes(coarse, coarse_sum);
        fine_total = add_earlier_lanes(fine, fine_sum);
    }

    SSD_DEVICE float from_start(int i) const { return ptx::exp2(coarse[i] + fine[i]); }
    SSD_DEVICE float to_end(int i) const { return ptx::exp2((coarse_total - coarse[i]) + (fine_total - fine[i])); }

    // Near 1 this is rounded correctly, as its error would compound from chunk to chunk.
    SSD_DEVICE float whole() const {
        const float total = coarse_total + fine_total;
        return total > -1 ? 1 + expm1f(total * float(M_LN2)) : ptx::exp2(total);
    }

  private:
    SSD_DEVICE static float add_earlier_lanes(float (&sums)[PER_LANE], float own) {
        SSD_UNROLL
        for (int distance = 1; distance < WARP; distance *= 2) {
            const float earlier = __shfl_up_sync(ALL_LANES, own, distance);
            own += lane() >= distance ? earlier : 0;
        }
        const float earlier = __shfl_up_sync(ALL_LANES, own, 1);
        SSD_UNROLL
        for (int i = 0; i < PER_LANE; ++i) {
            sums[i] += lane() > 0 ? earlier : 0;
        }
        return __shfl_sync(ALL_LANES, sums[PER_LANE - 1], WARP - 1);
    }
};

// L_t for a whole chunk, in shared memory.
template <int CHUNK> struct alignas(16) LogDecays {
    float coarse[CHUNK], fine[CHUNK];

    SSD_DEVICE void set(const Decays<CHUNK> & decays) {
        SSD_UNROLL
        for (int i = 0; i < decays.PER_LANE; ++i) {
            coarse[decays.token(i)] = decays.coarse[i];
            fine[decays.token(i)] = decays.fine[i];
        }
    }

    // gram[t][s] exp2(L_t - L_s) where s <= t, and zero elsewhere.
    SSD_DEVICE Tile mask(const Tile & gram, CausalTile where, bool may_be_diagonal = true) const {
        const int s = where.source * TILE + lane_column();
        const Quad coarse_s = Quad::at(coarse + s), fine_s = Quad::at(fine + s);
        return make_tile([&](int r, int j) {
            const int t = where.target * TILE + token_of_row(r);
            const float decay = ptx::exp2((coarse[t] - coarse_s[j]) + (fine[t] - fine_s[j]));
            return !may_be_diagonal || s + j <= t ? gram(r, j) * decay : 0.0f;
        });
    }
};

// What multiplies each token's column of a tile, in shared memory.
template <int CHUNK> struct alignas(16) TokenFactors {
    float u[CHUNK];          // of x: d times the scale of B
    float v[CHUNK];          // of x: the same, decayed to the chunk's end
    float from_start[CHUNK]; // of the state's part of y
    float y[CHUNK];          // of all of y: the scale of C

    SSD_DEVICE float chunk_decay() const { return from_start[CHUNK - 1]; }

    // The scales are those of this lane's tokens.
    SSD_DEVICE void set(const Decays<CHUNK> & decays, const float * B_scales, const float * C_scales) {
        const float whole = decays.whole();
        SSD_UNROLL
        for (int i = 0; i < decays.PER_LANE; ++i) {
            const int t = decays.token(i);
            u[t] = decays.d[i] * B_scales[i];
            v[t] = decays.d[i] * B_scales[i] * decays.to_end(i);
            from_start[t] = t == CHUNK - 1 ? whole : decays.from_start(i);
            y[t] = C_scales[i];
        }
    }

    // Tile i of y, from its two products and their rows' units.
    SSD_DEVICE Tile output(int i, const Tile & carried, const float (&carried_unit)[2], const Tile & within,
                           const float (&within_unit)[2]) const {
        const Quad decay = Quad::at(from_start + i * TILE + lane_column());
        const Tile sum = make_tile([&](int r, int j) {
            return fmaf(carried(r, j) * carried_unit[r], decay[j], within(r, j) * within_unit[r]);
        });
        return scale_columns(sum, y + i * TILE);
    }
};

} // namespace ssd::cuda
