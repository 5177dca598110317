// Which rows and keys a block takes.

#pragma once

#include "arch/tiles.cuh"
#include "ops/attention/decode/plan.h"
#include "runtime/scratch.h"

namespace ssd::cuda::attention {

using namespace ssd::attention;

// Divides by multiplying. A block needs a dozen quotients before its first load, and a decode lasts microseconds.
class Divisor {
  public:
    explicit Divisor(int divisor) : divisor(divisor) {
        while ((int64_t(1) << (shift - 31)) < divisor) {
            ++shift;
        }
        factor = uint32_t(((uint64_t(1) << shift) + divisor - 1) / divisor);
    }

    // Exact for any n that is not negative.
    SSD_DEVICE friend int operator/(int n, const Divisor & d) {
        return int(uint64_t(uint32_t(n)) * d.factor >> d.shift);
    }
    SSD_DEVICE friend int operator%(int n, const Divisor & d) { return n - n / d * d.divisor; }

  private:
    int divisor, shift = 31;
    uint32_t factor;
};

// The kernels' argument.
struct Job : AttentionProblem {
    Plan plan;
    float * of_splits; // [output row][part][split], a SoftmaxState each
    Divisor tiles, tile_blocks, kv_heads, splits, group_heads, page_keys, mask_heads, mask_seqs;
    int table_pitch;
    Preparation preparation{}; // if it is inline, and q is then its source

    Job(const AttentionProblem & p, const Plan & plan, void * scratch)
        : AttentionProblem(p), plan(plan), of_splits(reinterpret_cast<float *>(align_scratch(scratch))),
          tiles(plan.n_tile), tile_blocks(p.n_seq * p.n_kv_head * plan.n_split), kv_heads(p.n_kv_head),
          splits(plan.n_split), group_heads(p.group()), page_keys(p.page_table ? p.page_size : 1),
          mask_heads(p.mask.n_head), mask_seqs(p.mask.n_seq),
          table_pitch(p.page_table ? ceil_div(p.n_key, p.page_size) : 0) {}
};

// The attending launch of a plan that `is_resident`.
void attend_resident(const Job & job, void * stream);

struct Span {
    int begin, end;
};

struct Work {
    int seq, kv_head, split;
    int first_row, n_row; // of the packed rows
    int first_query, last_query;
    int length;
    int begin, start, end; // the block takes the keys from `start` to `end`, and then those from `begin`
    int extent;            // of all of them, in whole tiles

    SSD_DEVICE explicit Work(const Job & p) {
        // Under a causal mask a later tile of queries has more keys.
        const int block = blockIdx.x;
        const int tile = p.plan.longest_first ? p.plan.n_tile - 1 - block / p.tile_blocks : block % p.tiles;
        const int rest = p.plan.longest_first ? block % p.tile_blocks : block / p.tiles;
        kv_head = rest % p.kv_heads;
        split = rest / p.kv_heads % p.splits;
        seq = rest / p.kv_heads / p.splits;
        first_row = tile * p.plan.tile_rows;
        n_row = lesser(p.plan.tile_rows, p.n_query * (p.n_head / p.kv_heads) - first_row);
        first_query = query(p, 0);
        last_query = query(p, n_row - 1);
        find_keys(p);
    }

    // The length is read past L1, as a block may look at it before the previous launch has written it.
    SSD_DEVICE void find_keys(const Job & p) {
        length = p.lengths ? lesser(greater(__ldcg(p.lengths + seq), 0), p.n_key) : p.n_key;
        const Span all{seen_by(p, first_query).begin, seen_by(p, last_query).end};
        const int each = round_up((all.end - all.begin + p.plan.n_split - 1) / p.splits, TILE);
        begin = lesser(all.begin + split * each, all.end);
        end = lesser(begin + each, all.end);
        extent = round_up(unsigned(end - begin), ring::SLOT_ROWS);
        start = begin + first_tile(each, unsigned(end - begin) / ring::SLOT_ROWS) * ring::SLOT_ROWS;
    }

    // Blocks move in step, `apart` keys from each other. A power of two spreads them evenly over the memory's channels,
    // but a multiple of 640 costs an H100 up to 7%. So any other distance has its starts scattered by the golden ratio.
    SSD_DEVICE int first_tile(int apart, unsigned n_whole_tile) const {
        constexpr uint32_t GOLDEN_FRACTION = 0x9e3779b9;
        return apart & (apart - 1) ? int(uint64_t(split * GOLDEN_FRACTION) * n_whole_tile >> 32) : 0;
    }

    SSD_DEVICE bool has_tile(int tile) const { return tile * ring::SLOT_ROWS < extent; }
    SSD_DEVICE int first_key(int tile) const {
        const int key = start + tile * ring::SLOT_ROWS;
        return key < end ? key : key - extent;
    }

    SSD_DEVICE int query(const Job & p, int row) const { return (first_row + row) / p.group_heads; }
    SSD_DEVICE int head(const Job & p, int row) const {
        return kv_head * (p.n_head / p.kv_heads) + (first_row + row) % p.group_heads;
    }

    // Where the split's state of a part of that row goes.
    SSD_DEVICE float * state(const Job & p, int row, int n_part, int part) const {
        const int64_t number = ((seq * p.n_query + query(p, row)) * p.n_head + head(p, row)) * n_part + part;
        return p.of_splits + (number * p.plan.n_split + split) * SOFTMAX_FLOATS;
    }

    SSD_DEVICE Span seen_by(const Job & p, int query) const {
        const int end = p.causal ? greater(length - p.n_query + query + 1, 0) : length;
        return {p.window ? greater(end - p.window, 0) : 0, end};
    }

    SSD_DEVICE const uint16_t * mask_row(const Job & p, int query, int head) const {
        return static_cast<const uint16_t *>(p.mask.data) + seq % p.mask_seqs * p.mask.stride_seq +
               head % p.mask_heads * p.mask.stride_head + query * p.mask.stride_query;
    }
};

} // namespace ssd::cuda::attention
