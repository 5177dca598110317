// The two warpgroups that multiply, where each has 64 rows of its own.
//
// The softmax of a full tile overlaps the warpgroup's own product with the last tile's values. And the two warpgroups
// take turns to start their products, so that one's softmax runs beside the other's.

#pragma once

#include "ops/attention/prefill/cuda/rows.cuh"

namespace ssd::prefill_attention {

template <int DIM> class Consumer : Rows<DIM> {
    using Memory = Stages<DIM>;
    using Base = Rows<DIM>;
    using Base::await_turn, Base::factor, Base::group, Base::logits, Base::p, Base::pass_turn;

  public:
    SSD_DEVICE Consumer(const Job & p, int warp) : Base(p, warp) {}

    SSD_DEVICE void run(float * states) {
        const Work work(p);
        SSD_UNROLL
        for (int r = 0; r < 2; ++r) {
            factor[r] = this->stage_query(work, r);
        }
        ptx::proxy_fence_shared(); // the first turn shows a warpgroup all its queries
        if (group() == 1) {
            pass_turn();
        }
        for (KeyTile tile = this->next_tile(keys); tile.exists();) {
            await_turn();
            this->template multiply_keys<0>(keys);
            pass_turn();
            await_logits<0>();
            this->weigh_alone(tile);
            for (tile = this->next_tile(keys); tile.exists() && !tile.is_mixed && p.soft_cap == 0;) {
                await_turn();
                this->template multiply_keys<0>(keys);
                start_sums();
                pass_turn();
                await_logits<1>();
                this->weigh(factor);
                tile = this->next_tile(keys); // here, its loop keeps ptxas from moving the next wait before the softmax
                await_sums();
                this->prepare_operands();
            }
            start_sums();
            await_sums();
        }
        if (group() == 0) {
            await_turn();
        }
        this->store(states);
    }

  private:
    SSD_DEVICE void start_sums() {
        values.await_full();
        this->multiply_values(values.address());
    }

    template <int PENDING> SSD_DEVICE void await_logits() {
        ptx::wgmma_wait<PENDING>();
        ptx::pin(logits);
        ptx::barrier_arrive(keys.empty()); // each lane read the tile, and racecheck follows only its own arrival
        keys.advance();
    }

    // The weights in `logits` are made before it, and rounded after it.
    SSD_DEVICE void await_sums() {
        ptx::pin(logits);
        ptx::wgmma_wait<0>();
        ptx::pin(logits);
        this->pin_sums();
        ptx::barrier_arrive(values.empty(), lane() == 0);
        values.advance();
    }

    typename Memory::template Ring<0> keys = Memory::template ring<0>();
    typename Memory::template Ring<1> values = Memory::template ring<1>();
};

} // namespace ssd::prefill_attention
