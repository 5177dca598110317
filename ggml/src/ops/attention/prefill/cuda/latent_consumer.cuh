// The two warpgroups that multiply, where the heads are latent. Both have the same 64 rows, and each sums half of the
// values' channels.
//
// They take the tiles of keys in turn. A tile's owner scores it, and hands its weights and the softmax's state to the
// other. The tensor cores then run, for tile t:
//
//     the owner's sums of t - 1, and the other's      which free ring 0's stage, and ring 1's
//     the rest of the scores of t                     from ring 1
//     the first scores of t + 1                       from ring 0, beside the softmax of t

#pragma once

#include "ops/attention/prefill/cuda/rows.cuh"

namespace ssd::prefill_attention {

template <int DIM> class LatentConsumer : Rows<DIM> {
    using Memory = Stages<DIM>;
    using Base = Rows<DIM>;
    using Base::group, Base::logits, Base::top, Base::total, Base::weights;
    static_assert(Memory::N_STAGE == 2);

  public:
    SSD_DEVICE LatentConsumer(const Job & p, int warp) : Base(p, warp) {}

    SSD_DEVICE void run(float * states) {
        stage_queries();
        if (group() == 1) {
            own_half.advance();
        }
        KeyTile tile = this->next_tile(own_half);
        const bool has_no_tile = group() == 0 && !tile.exists();
        if (group() == 0 && tile.exists()) {
            tile = attend<false>(tile);
        }
        while (tile.exists()) {
            tile = attend<true>(tile);
        }
        if (tile.number == KeyTile::END && !has_no_tile) {
            take_over();
            await_products<0>();
        }
        this->store(states);
    }

  private:
    static constexpr int BOTH_GROUPS = 3; // the name of their barrier

    SSD_DEVICE static int member() { return threadIdx.x % (GROUP_WARPS * WARP); }

    // Each warpgroup stages one of a thread's two rows.
    SSD_DEVICE void stage_queries() {
        float * const factors = &Memory::handover().states[member()].x;
        factors[group()] = this->stage_query(Work(this->p), group());
        ptx::proxy_fence_shared();
        ptx::named_wait(BOTH_GROUPS, CONSUMER_WARPS * WARP);
        this->factor[0] = factors[0];
        this->factor[1] = factors[1];
        ptx::named_wait(BOTH_GROUPS, CONSUMER_WARPS * WARP);
    }

    template <int PENDING> SSD_DEVICE void await_products() {
        ptx::wgmma_wait<PENDING>();
        if (PENDING == 0) {
            ptx::pin(logits);
        }
        this->pin_sums();
    }

    // A tile of this warpgroup's, which FOLLOWS one of the other's or is the first. Returns its next one.
    template <bool FOLLOWS> SSD_DEVICE KeyTile attend(KeyTile tile) {
        this->template multiply_keys<0>(own_half);
        await_products<0>();
        const uint32_t summed = other_half.empty();
        if (FOLLOWS) {
            take_over();
        }
        other_half.await_full();
        this->template multiply_keys<1>(other_half);
        other_half.advance();
        if (FOLLOWS) {
            await_products<1>();
            ptx::barrier_arrive(summed, lane() == 0);
        }
        await_products<0>();
        this->weigh_alone(tile);
        hand_over(); // after the products have started, it would cost 2%
        this->multiply_values(own_half.address());
        await_products<0>();
        ptx::barrier_arrive(own_half.empty());
        own_half.advance();
        own_half.advance();
        return this->next_tile(own_half);
    }

    SSD_DEVICE void hand_over() const {
        Handover & to = Memory::handover();
        SSD_UNROLL
        for (int k = 0; k < Memory::KEYS / TILE; ++k) {
            to.weights[k][member()] = {weights[k][0], weights[k][1], weights[k][2], weights[k][3]};
        }
        to.states[member()] = {top[0], top[1], total[0], total[1]};
        this->pass_turn();
    }

    // Starts this warpgroup's sums of the other's tile, whose owner has seen it arrive.
    SSD_DEVICE void take_over() {
        const Handover & from = Memory::handover();
        this->await_turn();
        const float4 state = from.states[member()];
        SSD_UNROLL
        for (int k = 0; k < Memory::KEYS / TILE; ++k) {
            const uint4 words = from.weights[k][member()];
            memcpy(weights[k], &words, sizeof words);
            ptx::pin(weights[k]);
        }
        this->raise_top(0, state.x);
        this->raise_top(1, state.y);
        total[0] = state.z;
        total[1] = state.w;
        this->rescale_sums();
        this->multiply_values(other_half.address());
        other_half.advance();
    }

    typename Memory::template Ring<0> own_half = Memory::template ring<0>();
    typename Memory::template Ring<1> other_half = Memory::template ring<1>();
};

} // namespace ssd::prefill_attention
