// The warps that fill a small batch's rings.

#pragma once

#include "arch/ptx/streaming.cuh"
#include "arch/stage_ring.cuh"
#include "matmul/cuda/batch_ends.cuh"
#include "runtime/cuda/tensor_map.h"
#include "runtime/tickets.h"

namespace ssd::matmul::batch {

// Each quarter of a stage has two halves: the tile's, or the gate's and up's.
template <int WIDTH> class WeightProducer : Block<WIDTH> {
    using B = Block<WIDTH>;
    using B::job, B::l;

  public:
    SSD_DEVICE explicit WeightProducer(const B & block) : B(block), ring(B::weight_ring()) {}

    // With a tensor map there is one warp, and otherwise one for each half.
    SSD_DEVICE void run(const CUtensorMap * map, int warp) {
        this->for_steps([&](int tile, int step, int n_before) {
            ring.await_empty();
            l.has_map ? copy_tiles(map, tile, step, n_before) : copy_by_lanes(warp, tile, step);
            ring.advance();
        });
        if (!l.has_map) {
            finish_copies();
        }
    }

  private:
    SSD_DEVICE int first_row(int tile, int half) const {
        return (job.is_paired() ? tile : 2 * tile + half) * l.n_team * (TEAM_ROWS / 2);
    }
    SSD_DEVICE uint32_t place(int quarter, int half) const {
        return ring.address() + (2 * quarter + half) * (this->quarter_bytes() / 2);
    }

    SSD_DEVICE void copy_tiles(const CUtensorMap * map, int tile, int step, int n_before) const {
        ptx::proxy_fence_shared();
        if (ptx::elect_one()) {
            const uint64_t policy = ptx::evict_first();
            SSD_UNROLL
            for (int quarter = 0; quarter < TEAM_WARPS; ++quarter) {
                if (const int older = n_before * TEAM_WARPS + quarter - l.window;
                    older >= 0 && n_before < l.n_weight_stage) {
                    ptx::barrier_wait(this->barrier(older / TEAM_WARPS, older % TEAM_WARPS), 0);
                }
                const uint32_t full = ring.full + 8 * quarter;
                const int start = quarter * int(job.weights.row_bytes) + step * l.step_bytes;
                ptx::arrive_and_expect(full, this->quarter_bytes());
                SSD_UNROLL
                for (int half = 0; half < 2; ++half) {
                    ptx::stream_tile(place(quarter, half), map + (half && job.is_paired()), start / 16 * 4,
                                     first_row(tile, half) / TEAM_WARPS, full, policy);
                }
            }
        }
        __syncwarp();
    }

    // Eight lanes share a row. Rows that do not exist keep stale bytes.
    SSD_DEVICE void copy_by_lanes(int half, int tile, int step) const {
        constexpr int MOST_PITCH = 304; // Q8_0's
        const Weights & w = job.weights;
        const int quarter = lane() / 8, first = first_row(tile, half) + quarter;
        const int begin = step * l.step_bytes, unit = lane() % 8 * 16;
        const int bytes = lesser(l.step_bytes, int(w.row_bytes) - begin) - unit;
        const char * from = (half && job.is_paired() ? job.up_weights : w.data) + first * w.row_bytes + begin + unit;
        uint32_t to = place(quarter, half) + unit;
#pragma unroll 4
        for (int left = lesser(8 * l.n_team, (w.n_row - first + 3) / 4); left > 0; --left) {
            const int skew = uintptr_t(from) % 16;
            SSD_UNROLL
            for (int at = 0; at < MOST_PITCH; at += 8 * 16) {
                if (at < skew + bytes) {
                    ptx::copy_async_ahead<256>(to + at, from - skew + at, true);
                }
            }
            from += TEAM_WARPS * w.row_bytes;
            to += l.pitch;
        }
        ptx::arrive_after_copies(ring.full + 8 * quarter);
    }

    Ring ring;
};

// This warp claims tokens for its block's workers to encode, until none is left. So a block waits only for tokens that
// running blocks have claimed. The next launch claims from the same ticket, and so may start only after the last claim.
template <int WIDTH> class OperandProducer : Block<WIDTH> {
    using B = Block<WIDTH>;
    using B::job, B::l;

  public:
    SSD_DEVICE OperandProducer(const B & block, int n_block)
        : B(block), ring(B::operand_ring()), a(job.activations), last(a.n_token + n_block - 1) {}

    SSD_DEVICE void run() {
        l.encodes ? share_encoding() : ptx::await_previous_launch();
        ptx::release_next_launch();
        const char * const operands = job.template at<char>(l.operands[is_interleaved(job.weights.type)]);
        this->for_steps([&](int, int step, int) {
#pragma unroll 1
            for (int panel = 0; panel < STEP_PANELS; panel += B::STAGE_PANELS) {
                copy(operands + (step * STEP_PANELS + panel) * B::PANEL_BYTES);
            }
        });
        if (l.encodes && lane() == 0) {
            ptx::draw_number(job.context.tickets + ENCODED_TICKET, last); // the last of these resets it
        }
        if (!l.has_tma) {
            finish_copies();
        }
    }

  private:
    SSD_DEVICE unsigned claim() const {
        return lane() == 0 ? ptx::draw_number(job.context.tickets + CLAIMED_TICKET, last) : 0;
    }

    SSD_DEVICE void tell_workers(int token, float factor) const {
        if (lane() == 0) {
            this->messages().token = token;
            this->messages().factor = factor;
        }
        __syncwarp();
        B::meet(TOKEN_CLAIMED);
    }

    SSD_DEVICE float2 await_workers() const {
        B::meet(TOKEN_WRITTEN);
        const float2 each = lane() < B::WORKER_WARPS ? this->messages().of_warps[lane()] : float2{};
        return {a.prologue == Prologue::NORM ? warp_sum(each.x) : 0, largest_in_warp(each.y)};
    }

    // Nearly every token is within F16's range as it is, so it is written as it is read, and only otherwise again. A
    // norm's divisor goes into its scale.
    SSD_DEVICE void share_encoding() const {
#pragma unroll 1
        for (unsigned next = claim();;) {
            const int token = __shfl_sync(ALL_LANES, next, 0);
            tell_workers(token, 1);
            ptx::await_previous_launch();
            if (token >= a.n_token) {
                break;
            }
            float unit = gate_of_token(a, token);
            const float2 all = await_workers();
            next = claim();
            if (all.y > 0 && !needs_no_scale(all.y)) {
                const Scale scale(all.y);
                unit *= scale.value() * (1 / F16_RANGE);
                tell_workers(token, scale.inverse() * F16_RANGE);
                B::meet(TOKEN_WRITTEN);
            }
            if (lane() == 0) {
                job.template at<float>(0)[token] =
                    unit * (a.prologue == Prologue::NORM ? inverse_rms(all.x, a.n_column, a.epsilon) : 1);
                ptx::count_up(job.context.tickets + ENCODED_TICKET);
            }
        }
        ptx::await_count(job.context.tickets + ENCODED_TICKET, a.n_token);
        ptx::proxy_fence_global();
        __syncwarp();
    }

    SSD_DEVICE void copy(const char * from) {
        ring.await_empty();
        if (l.has_tma) {
            if (ptx::elect_one()) {
                ptx::copy_bulk(ring.address(), from, B::OPERAND_BYTES, ring.full);
                ptx::barrier_arrive(ring.full);
            }
            __syncwarp();
        } else {
#pragma unroll 8
            for (int at = 16 * lane(); at < B::OPERAND_BYTES; at += 16 * WARP) {
                ptx::copy_async(ring.address() + at, from + at);
            }
            ptx::arrive_after_copies(ring.full);
        }
        ring.advance();
    }

    Ring ring;
    const Activations & a;
    unsigned last; // of the draws from each of the two tickets
};

} // namespace ssd::matmul::batch
