// How a block of few_grouped.cu finds its runs. All blocks put the groups in one order: the routed ones by expert, and
// then the dense ones. Each takes an equal share of their tiles, by cost.

#pragma once

#include "arch/running_sum.cuh"
#include "matmul/cuda/few_operand.cuh"
#include "matmul/cuda/routing.cuh"
#include "matmul/few_grouped.h"

namespace ssd::matmul::few_grouped {

using few::MOST_TOKENS, few::shared_at, few::TILE_ROWS;

SSD_DEVICE int tile_rows(const Product & p) { return p.is_paired() ? TILE_ROWS / 2 : TILE_ROWS; }

// Each function is for the whole block, and a barrier must follow it.
class RunFinder {
  public:
    SSD_DEVICE explicit RunFinder(const Launch & launch)
        : launch(launch), l(launch.layout), r(launch.products[0].routing), ids(shared_at<int>(l.buffers)),
          counts(shared_at<int>(l.counts)), lane_experts(ceil_div(r.n_expert, WARP)) {}

    SSD_DEVICE void clear() const {
        for (int expert = threadIdx.x; expert < lane_experts * WARP; expert += blockDim.x) {
            counts[expert] = 0;
        }
    }

    SSD_DEVICE void count() const {
        for (int i = threadIdx.x; i < round_up(r.n_assignment(), WARP); i += blockDim.x) {
            const int id = ids[i] = i < r.n_assignment() ? id_of(r, i) : -1;
            if (unsigned(id) < unsigned(r.n_expert)) {
                atomicAdd(counts + id, 1);
            }
        }
    }

    // A warp finds each.
    SSD_DEVICE void find() const {
        if (warp() >= l.most_runs) {
            return;
        }
        int own = 0;
#pragma unroll 4
        for (int i = 0; i < lane_experts; ++i) {
            own += groups_of(counts[lane() * lane_experts + i]);
        }
        const int through = running_sum(own);
        const int n_groups[] = {__shfl_sync(ALL_LANES, through, WARP - 1), l.n_part > 1 ? groups_of(r.n_token) : 0};
        int n_tiles[MOST_PARTS], total = 0;
        SSD_UNROLL
        for (int i = 0; i < MOST_PARTS; ++i) {
            n_tiles[i] = n_groups[i] * l.parts[i].n_split * l.parts[i].n_tile;
            total += n_tiles[i] * l.parts[i].tile_cost;
        }
        const int share = (total + l.n_block - 1u) / l.n_block;
#pragma unroll 1
        for (int number = warp(); number < l.most_runs; number += l.n_warp + 2) {
            Run & run = shared_at<Run>(l.runs)[number];
            const int group = place(run, number, n_tiles, share * blockIdx.x, share);
            if (group >= 0) {
                run.part == 0 ? gather(run, group, through - own, through) : take_tokens(run, group);
            }
        }
    }

  private:
    SSD_DEVICE static int groups_of(unsigned n_use) { return (n_use + MOST_TOKENS - 1) / MOST_TOKENS; }

    // A block has the tiles that begin within its share. Returns the run's group, or -1 if it has no such run.
    SSD_DEVICE int place(Run & run, int number, const int (&n_tiles)[MOST_PARTS], int begin, int share) const {
        SSD_UNROLL
        for (int i = 0; i < MOST_PARTS && i < l.n_part; ++i) {
            const Part & part = l.parts[i];
            const auto tile_at = [&](int cost) {
                return lesser<unsigned>((greater(cost, 0) + part.tile_cost - 1u) / part.tile_cost, n_tiles[i]);
            };
            const unsigned first = tile_at(begin), end = tile_at(begin + share), n_tile = part.n_tile;
            const unsigned first_split = first / n_tile, split = first_split + number;
            if (first < end && split * n_tile < end) {
                const int rows = tile_rows(launch.products[i]);
                run.part = i;
                run.split = split % part.n_split;
                run.first_row = (greater(first, split * n_tile) - split * n_tile) * rows;
                run.end_row =
                    lesser<int>(lesser(end - split * n_tile, n_tile) * rows, launch.products[i].weights.n_row);
                return split / part.n_split;
            }
            number -= first < end ? (end - 1) / n_tile + 1 - first_split : 0;
            begin -= n_tiles[i] * part.tile_cost;
        }
        run.n_member = 0;
        return -1;
    }

    // The lane's experts have the groups from `before` up to `through`. An expert's uses join its groups in order.
    SSD_DEVICE void gather(Run & run, int group, int before, int through) const {
        const int owner = __popc(__ballot_sync(ALL_LANES, through <= group));
        const int n_use = lane() < lane_experts ? counts[owner * lane_experts + lane()] : 0;
        const int end = __shfl_sync(ALL_LANES, before, owner) + running_sum(groups_of(n_use));
        const int found = __popc(__ballot_sync(ALL_LANES, end <= group)), expert = owner * lane_experts + found;
        int rank = __shfl_sync(ALL_LANES, end - groups_of(n_use) - group, found) * MOST_TOKENS;
        run.expert = expert;
        run.n_member = lesser(__shfl_sync(ALL_LANES, n_use, found) + rank, int(MOST_TOKENS));
#pragma unroll 4
        for (int first = 0; first < r.n_assignment(); first += WARP) {
            const bool is_use = ids[first + lane()] == expert;
            const unsigned uses = __ballot_sync(ALL_LANES, is_use);
            if (const unsigned place = rank + __popc(uses & ~(~0u << lane())); is_use && place < MOST_TOKENS) {
                run.members[place] = first + lane();
            }
            rank += __popc(uses);
        }
    }

    SSD_DEVICE void take_tokens(Run & run, int group) const {
        run.expert = 0;
        run.n_member = lesser(r.n_token - group * MOST_TOKENS, int(MOST_TOKENS));
        run.members[lane() % MOST_TOKENS] = group * MOST_TOKENS + lane() % MOST_TOKENS;
    }

    const Launch & launch;
    const Layout & l;
    const Routing & r;
    int *ids, *counts;
    int lane_experts;
};

// For a whole warp: its place among the block's runs.
class Runs {
  public:
    SSD_DEVICE explicit Runs(const Launch & launch) : launch(launch) {}

    // False past the last.
    SSD_DEVICE bool advance() {
        if (++number == launch.layout.most_runs || run().n_member == 0) {
            return false;
        }
        of_part = __shfl_sync(ALL_LANES, run().part, 0); // known to be uniform
        return true;
    }

    SSD_DEVICE const Run & run() const { return shared_at<Run>(launch.layout.runs)[number]; }
    SSD_DEVICE const Product & product() const { return launch.products[of_part]; }
    SSD_DEVICE const Part & part() const { return launch.layout.parts[of_part]; }

  private:
    const Launch & launch;
    int number = -1, of_part = 0;
};

} // namespace ssd::matmul::few_grouped
