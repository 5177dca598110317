// A head's channels in registers, and what a preparation does to them.

#pragma once

#include "arch/activations.cuh"
#include "arch/reductions.cuh"
#include "arch/rows.cuh"
#include "ops/attention/preparation.h"

namespace ssd::cuda::attention {

using namespace ssd::attention;

// A token's RoPE, in shared memory: a channel becomes itself times `own`, plus the other of its pair times `other`.
template <int DIM> struct Rotation {
    alignas(16) float own[DIM], other[DIM];
};

// A block's threads make the rotations of some tokens. Each has one pair.
template <int DIM> class Rotator {
  public:
    // This reads no result of an earlier launch.
    SSD_DEVICE void fetch_frequency(const Rope & rope) {
        turns = rope.turns[pair()];
        axis = rope.axes[pair()];
        divisor = rope.divisors && pair() < rope.n_pair ? rope.divisors[pair()] : 1;
    }

    // For `count` of the `n_token` tokens. The whole turns are taken off exactly, so a large position loses no bits.
    SSD_DEVICE void fill(Rotation<DIM> * rotations, const Rope & rope, int first, int count, int n_token) const {
        for (int i = threadIdx.x / PAIRS; pair() < rope.n_pair && i < count; i += blockDim.x / PAIRS) {
            const float position = float(rope.positions[int64_t(axis) * n_token + first + i]), step = turns / divisor;
            float sine, cosine;
            sincospif(2 * fmaf(position, step, -rintf(position * step)), &sine, &cosine);
            const int a = rope.first_of(pair()), b = rope.second_of(pair());
            rotations[i].own[a] = rotations[i].own[b] = cosine * rope.magnitude;
            rotations[i].other[a] = -sine * rope.magnitude;
            rotations[i].other[b] = sine * rope.magnitude;
        }
    }

  private:
    static constexpr int PAIRS = DIM / 2;
    static_assert(PAIRS <= Rope::MOST_PAIRS);

    SSD_DEVICE static int pair() { return threadIdx.x % PAIRS; }

    float turns = 0, divisor = 1;
    int axis = 0;
};

// A *holder* is a warp, or half a warp for heads of 64. Each of its lanes has four channels of each part.
template <int DIM> struct Head {
    static constexpr int PARTS = count_parts(DIM), WIDTH = part_channels(DIM), LANES = WIDTH / 4;

    Quad parts[PARTS];

    SSD_DEVICE static int holder() { return LANES == WARP ? warp() : int(threadIdx.x) / LANES; }
    SSD_DEVICE static int channel(int part) { return part * WIDTH + lane() % LANES * 4; }

    template <class F> SSD_DEVICE static Head of(F quad_at) {
        Head head;
        SSD_UNROLL
        for (int part = 0; part < PARTS; ++part) {
            head.parts[part] = quad_at(channel(part));
        }
        return head;
    }

    SSD_DEVICE static Head at(const float * row) {
        return of([&](int first) { return Quad::at(row + first); });
    }

    SSD_DEVICE static Head weights_of(const Source & source) { return source.norm ? at(source.norm) : Head{}; }

    // All of a warp's lanes call it, and its holders may have different sources.
    SSD_DEVICE void prepare(const Preparation & all, const Source & source, const Head & weights,
                            const Rotation<DIM> & rotation) {
        if (all.has_norm()) {
            normalise(source, weights);
        }
        if (all.rope.n_pair) {
            rotate(all.rope, source, rotation);
        }
    }

    SSD_DEVICE void store(float * row) const {
        SSD_UNROLL
        for (int part = 0; part < PARTS; ++part) {
            parts[part].store(row + channel(part));
        }
    }

    SSD_DEVICE void store(uint16_t * row) const {
        SSD_UNROLL
        for (int part = 0; part < PARTS; ++part) {
            const Quad & x = parts[part];
            *reinterpret_cast<uint2 *>(row + channel(part)) = {round_pair<GGML_SSD_F16>(x[0], x[1]),
                                                               round_pair<GGML_SSD_F16>(x[2], x[3])};
        }
    }

    SSD_DEVICE void store(const Store & cache, int64_t row, int kv_head) const {
        if (uint16_t * const to = cache.head_at(row, kv_head, DIM)) {
            store(to);
        }
    }

  private:
    SSD_DEVICE void normalise(const Source & source, const Head & weights) {
        float squares = 0;
        SSD_UNROLL
        for (int part = 0; part < PARTS; ++part) {
            squares = add_squares(squares, parts[part]);
        }
        const float factor = inverse_rms(lanes_sum<LANES>(squares), DIM, source.epsilon);
        SSD_UNROLL
        for (int part = 0; source.norm && part < PARTS; ++part) {
            parts[part] = normed(parts[part], factor, weights.parts[part]);
        }
    }

    // Pairs that are not interleaved lie within the first part, or else have a channel in each.
    SSD_DEVICE void rotate(const Rope & rope, const Source & source, const Rotation<DIM> & rotation) {
        const int apart = channel(0) < rope.n_pair ? rope.n_pair / 4 : -rope.n_pair / 4;
        const Quad across =
            make_quad([&](int j) { return __shfl_sync(ALL_LANES, parts[0][j], (lane() + apart) & (WARP - 1)); });
        const Head before = *this;
        SSD_UNROLL
        for (int part = 0; part < PARTS; ++part) {
            if (source.rotates && channel(part) < 2 * rope.n_pair) {
                const Quad own = Quad::at(rotation.own + channel(part)),
                           other = Quad::at(rotation.other + channel(part));
                parts[part] = make_quad([&](int j) {
                    const float partner = rope.is_interleaved                 ? before.parts[part][j ^ 1]
                                          : PARTS > 1 && rope.n_pair == WIDTH ? before.parts[PARTS - 1 - part][j]
                                                                              : across[j];
                    return fmaf(before.parts[part][j], own[j], __fmul_rn(partner, other[j]));
                });
            }
        }
    }
};

} // namespace ssd::cuda::attention
