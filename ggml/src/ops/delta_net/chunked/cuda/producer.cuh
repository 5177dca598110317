// The warp that fills the ring: the operands by TMA or cp.async, and the rows of v by cp.async.

#pragma once

#include "arch/ptx/copy.cuh"
#include "ops/delta_net/chunked/cuda/block.cuh"

namespace ssd::delta_net::chunked {

template <class Operands>
SSD_DEVICE void copy_operands(uint32_t to, const Operands & from, bool bulk_copy, uint32_t barrier) {
    if (!bulk_copy) {
        for (int at = lane() * 16; at < int(sizeof from); at += WARP * 16) {
            ptx::copy_async(to + at, reinterpret_cast<const char *>(&from) + at);
        }
    } else if (lane() == 0) {
        ptx::copy_bulk(to, &from, sizeof from, barrier);
    }
}

template <Values VALUES> SSD_DEVICE void produce(const Job & job, const Plan & plan, const Share & own) {
    constexpr int PER_WORD = VALUES == Values::BF16 ? 2 : 1;
    const int keys = job.gates_channels ? own.head : job.key_head_of(own.head);
    auto ring = ring_of(plan);
    for (int chunk = job.first_chunk; chunk < job.first_chunk + job.n_chunk; ++chunk, ring.advance()) {
        const Span span = job.chunks[chunk];
        const uint32_t stage = ring.address();
        ring.await_empty();
        copy_operands(stage, job.keys(own.seq, keys, chunk), plan.bulk_copy, ring.full());
        copy_operands(stage + sizeof(KeyOperands), job.operands(own.seq, own.head, chunk), plan.bulk_copy, ring.full());
        for (int row = lane_row(); row < ValueRows::COUNT; row += WARP / 4) {
            const int step = row - CONV_HISTORY, token = span.first + step;
            const bool is_read = step < span.n_token && (step >= 0 || VALUES == Values::CONVOLVED);
            const float * const from = is_read && token < 0 ? job.value_before_start(own.seq, token, own.head)
                                                            : job.v.at(own.seq, is_read ? token : 0, own.head);
            const uint32_t to = stage + OPERAND_BYTES + (ValueRows::offset(row) + lane_column()) * 4;
            SSD_UNROLL
            for (int w = 0; w < MOST_WARPS; ++w) {
                if (w < plan.n_warp && lane_column() < WARP_CHANNELS / PER_WORD) {
                    ptx::copy_async(to + w * sizeof(ValueRows),
                                    from + (own.channel + w * WARP_CHANNELS) / PER_WORD + lane_column(), is_read);
                }
            }
        }
        ptx::arrive_after_copies(ring.full());
        __syncwarp();
    }
    finish_copies();
}

} // namespace ssd::delta_net::chunked
