// From the consumers' sums of few.cu to its result.
//
// With split-K, each block marks its partials in scratch as missing, and then draws a ticket, all before its first tile
// is done. The block with the last ticket *owns* the group's rows, and reads the partials until none is missing. It so
// waits only for blocks that are running, and no fence lies between the last tile and the result.

#pragma once

#include "matmul/cuda/few_block.cuh"

namespace ssd::matmul::few {

constexpr uint32_t MISSING = ~0u; // a NaN

SSD_DEVICE void add(float4 & a, const float4 & b) { a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// One warp adds each tile's sums in the consumers' order. It must keep up with them all, so little is left in its loop.
class Reducer : Block {
  public:
    SSD_DEVICE explicit Reducer(const Block & block)
        : Block(block), partials(l.uses_scratch ? in_scratch() : shared_at<char>(l.partials)) {}

    SSD_DEVICE void run() const {
        const int n_pair = 1 << (l.slot_shift - 3), n_busy = n_panel();
        const bool has_slot = lane() % 4 < n_pair;
        char * const own_squares = partials + split * SQUARE_BYTES + 16 * lane();
        char * own = partials + l.partial_bytes(0) + 16 * ((split << l.slot_shift) + lane_row() * n_pair + lane() % 4);
        int offsets[MOST_WARPS];
        SSD_UNROLL
        for (int warp = 0; warp < MOST_WARPS; ++warp) {
            offsets[warp] = sums_in_stage(warp);
        }
        ptx::await_previous_launch();
        const bool owns = l.n_split == 1 || draws_last_ticket(own_squares, own, has_slot);
        if (lane() == 0) {
            is_owner() = owns;
        }

        Ring ring{l};
        ptx::barrier_wait(ring.done(), ring.parity);
        put(own_squares, has_norm() ? sum_of_squares() : float4{}, lane() < 2);
        float4 parts[MOST_WARPS] = {};
#pragma unroll 1
        for (int left = n_tile(); left > 0; --left, own += l.tile_bytes(), ring.advance()) {
            const char * const stage = ring.stage();
            ptx::barrier_wait(ring.done(), ring.parity);
            SSD_UNROLL
            for (int warp = 0; warp < MOST_WARPS; ++warp) {
                if (warp < n_busy) {
                    parts[warp] = *reinterpret_cast<const float4 *>(stage + offsets[warp]);
                }
            }
            float4 sum = parts[0];
            SSD_UNROLL
            for (int warp = 1; warp < MOST_WARPS; ++warp) {
                add(sum, parts[warp]);
            }
            put(own, sum, has_slot);
            __syncwarp();
            ptx::barrier_arrive(ring.empty(), lane() == 0);
        }
    }

  private:
    // Only lane 0 gets the answer.
    SSD_DEVICE bool draws_last_ticket(char * own_squares, char * own, bool has_slot) const {
        const uint4 marks{MISSING, MISSING, MISSING, MISSING};
        ptx::store_relaxed(own_squares, marks, lane() < 2);
#pragma unroll 1
        for (int left = n_tile(); left > 0; --left, own += l.tile_bytes()) {
            ptx::store_relaxed(own, marks, has_slot);
        }
        __syncwarp();
        const unsigned last = l.n_split - 1;
        return lane() == 0 && ptx::draw_ticket(job.context.tickets + l.first_ticket + group, last) == last;
    }

    SSD_DEVICE static void put(char * to, const float4 & v, bool wanted) {
        const auto bits = [](float value) { return lesser(__float_as_uint(value), MISSING - 1); };
        ptx::store_relaxed(to, {bits(v.x), bits(v.y), bits(v.z), bits(v.w)}, wanted);
    }

    // An even lane gets those of the first four tokens, and an odd one the rest.
    SSD_DEVICE float4 sum_of_squares() const {
        float4 sum = lane() / 2 < n_panel() ? reinterpret_cast<const float4 *>(squares(0))[lane()] : float4{};
#pragma unroll 1
        for (int distance = 2; distance < WARP; distance *= 2) {
            const auto other = [&](float v) { return __shfl_xor_sync(ALL_LANES, v, distance); };
            add(sum, {other(sum.x), other(sum.y), other(sum.z), other(sum.w)});
        }
        return sum;
    }

    char * partials;
};

// The consumers and the reducer add the partials in the splits' order, and apply the epilogue. In each *round* a thread
// has one slot, whose value 2r + j is row r and token j.
class Finisher : Block {
  public:
    SSD_DEVICE explicit Finisher(const Block & block)
        : Block(block), e(job.epilogue), own_tile(threadIdx.x >> l.slot_shift),
          slot(threadIdx.x - (own_tile << l.slot_shift)), token(2 * slot & ((1 << (l.slot_shift - 2)) - 1)) {}

    // What is added to a round is on its way during the round before.
    SSD_DEVICE void run() const {
        const int round_rows = l.round_tiles << row_shift();
        int row = own_tile < l.round_tiles ? (own_tile << row_shift()) + (slot >> (l.slot_shift - 3)) : n_row;
        Addends next = addends_of(row);
        float factors[2];
        SSD_UNROLL
        for (int j = 0; j < 2; ++j) {
            factors[j] = (e.scales ? *e.scales : 1) * (has_token(j) ? gate_of_token(job.activations, token + j) : 1);
        }
#pragma unroll 1
        for (int first = 0, within = 0, left = n_row; left > 0; left -= round_rows, row += round_rows) {
            if (within == 0) {
                meet();
                if (!is_owner()) {
                    return;
                }
                if (l.uses_scratch) {
                    gather(first);
                    meet();
                }
            }
            const Quad addends = make_quad(
                [&](int i) { return fmaf(next.biases[i / 2] + next.residual[i], e.factor, next.second_residual[i]); });
            if (left > round_rows) {
                next = addends_of(row + round_rows);
            }
            if (first == 0 && has_norm()) {
                divide_by_norm(factors);
            }
            if (row < n_row) {
                const float4 sum = sum_of(within + own_tile);
                store(row, {{sum.x * factors[0], sum.y * factors[1], sum.z * factors[0], sum.w * factors[1]}}, addends);
            }
            first += l.round_tiles;
            within = within + l.round_tiles == l.gathered_tiles ? 0 : within + l.round_tiles;
        }
    }

  private:
    struct Addends {
        float biases[2];
        Quad residual, second_residual;
    };

    SSD_DEVICE int n_thread() const { return (l.n_warp + 1) * WARP; }
    SSD_DEVICE bool has_token(int j) const { return token + j < job.activations.n_token; }
    SSD_DEVICE bool exists(int row, int i) const { return has_token(i % 2) && row + i / 2 * 8 < n_row; }
    SSD_DEVICE unsigned place(int row, int j) const { return (token + j) * job.weights.n_row + first_row + row; }

    SSD_DEVICE void meet() const {
        __syncwarp();
        ptx::named_wait(1, n_thread());
    }

    SSD_DEVICE Addends addends_of(int row) const {
        const auto load = [&](const float * first, int i) {
            return __uint_as_float(ptx::load_word(first + i / 2 * 8, exists(row, i)));
        };
        const auto load_all = [&](const float * values) {
            return values ? make_quad([&](int i) { return load(values + place(row, i % 2), i); }) : Quad{};
        };
        Addends a{{}, load_all(e.residual), load_all(e.second_residual)};
        SSD_UNROLL
        for (int r = 0; r < 2 && e.biases; ++r) {
            a.biases[r] = load(e.biases + first_row + row, 2 * r);
        }
        return a;
    }

    // Brings the partials from tile `first` on to shared memory. The squares come with tile 0.
    SSD_DEVICE void gather(int first) const {
        constexpr int BATCH = 8;
        const char * const from = in_scratch() + first * l.tile_bytes();
        const int bytes = l.partial_bytes(lesser(n_tile() - first, l.gathered_tiles)), stride = 16 * n_thread();
#pragma unroll 1
        for (int at = 16 * threadIdx.x; at < bytes;) {
            uint4 units[BATCH];
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                units[i] = ptx::load_relaxed(from + at + i * stride, at + i * stride < bytes);
            }
            uint32_t most = 0;
            SSD_UNROLL
            for (int i = 0; i < BATCH && at + i * stride < bytes; ++i) {
                const uint4 & unit = units[i];
                *shared_at<uint4>(at + i * stride) = unit;
                most = greater(greater(greater(most, unit.x), unit.y), greater(unit.z, unit.w));
            }
            at += most == MISSING ? 0 : BATCH * stride;
        }
    }

    SSD_DEVICE void divide_by_norm(float (&factors)[2]) const {
        float sums[2] = {};
#pragma unroll 1
        for (int i = 0; i < l.n_split; ++i) {
            const float2 own = *shared_at<float2>(l.partials + i * SQUARE_BYTES + 4 * token);
            sums[0] += own.x;
            sums[1] += own.y;
        }
        SSD_UNROLL
        for (int j = 0; j < 2; ++j) {
            factors[j] *= rsqrtf(fmaf(sums[j], ptx::reciprocal(float(job.weights.n_column)), job.activations.epsilon));
        }
    }

    SSD_DEVICE float4 sum_of(int tile) const {
        const float4 * const first = shared_at<float4>(l.partials + l.partial_bytes(tile)) + slot;
        float4 sum = *first;
#pragma unroll 1
        for (int i = 1; i < l.n_split; ++i) {
            add(sum, first[i << l.slot_shift]);
        }
        return sum;
    }

    SSD_DEVICE void store(int row, const Quad & sums, const Quad & addends) const {
        Quad values = make_quad([&](int i) { return fmaf(sums[i], e.factor, addends[i]); });
        SSD_UNROLL
        for (int j = 0; j < 2 && job.is_paired(); ++j) {
            values.v[j] = of_gate(e.glu, sums[j]) * of_up(e.glu, sums[j + 2]);
        }
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            ptx::store_word(e.out + place(row, i % 2) + i / 2 * 8, __float_as_uint(values[i]),
                            exists(row, i) && (i < 2 || !job.is_paired()));
        }
    }

    const Epilogue & e;
    int own_tile, slot, token;
};

} // namespace ssd::matmul::few
