// out = epilogue(prologue(activations) weights^T) for up to 8 tokens, in one launch that reads the weights once. few.h
// has the tiling.
//
// A producer warp brings tiles through a ring, and starts before the launch before this one has ended. Each consumer
// warp encodes its own panel into registers, so nothing waits for the whole block before the loop. It leaves each
// tile's sums in the stage, where a reducer warp adds them in the warps' order. With split-K, the block that draws its
// group's last ticket adds the partials in the splits' order, so no block waits for another.

#include "arch/stage_ring.cuh"
#include "matmul/cuda/few_engines.cuh"
#include "matmul/cuda/few_exact.cuh"

namespace ssd::matmul::few {
namespace {

SSD_DEVICE void add(float4 & a, const float4 & b) { a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A stage goes from the producer (full) to the consumers (done), to the reducer (empty), and back.
struct Ring {
    const Layout & l;
    int index = 0, parity = 0;

    SSD_DEVICE uint32_t full() const {
        return ptx::shared_address(dynamic_shared()) + l.barriers + index * STAGE_BARRIER_BYTES;
    }
    SSD_DEVICE uint32_t done() const { return full() + 8; }
    SSD_DEVICE uint32_t empty() const { return full() + 16; }
    SSD_DEVICE char * stage() const { return dynamic_shared() + index * TILE_ROWS * l.pitch; }

    SSD_DEVICE void advance() {
        if (++index == l.n_stage) {
            index = 0;
            parity ^= 1;
        }
    }
};

// What the warps of a block have in common. Its rows are those of the result.
struct Block {
    SSD_DEVICE Block(const Job<Layout> & job, int number)
        : job(job), l(job.layout), group(number / l.n_split), split(number % l.n_split) {
        const auto start = [](int all, int n_share, int i) { return i * (all / n_share) + lesser(i, all % n_share); };
        first_row = start(job.weights.n_row, l.n_group, group);
        n_row = start(job.weights.n_row, l.n_group, group + 1) - first_row;
        first_panel = start(l.n_panel, l.n_split, split);
        end_panel = start(l.n_panel, l.n_split, split + 1);
    }

    SSD_DEVICE int tile_rows() const { return job.is_paired() ? TILE_ROWS / 2 : TILE_ROWS; }
    SSD_DEVICE int n_tile() const {
        return job.is_paired() ? ceil_div(n_row, TILE_ROWS / 2) : ceil_div(n_row, TILE_ROWS);
    }
    SSD_DEVICE bool has_norm() const { return job.activations.prologue == Prologue::NORM; }
    SSD_DEVICE float * squares(int warp) const { return shared_at<float>(l.squares) + warp * MOST_TOKENS; }
    SSD_DEVICE int & is_last() const { return *shared_at<int>(l.barriers + 24); }

    // These are of the lane's four sums. In the last two it has a place only if one of its tokens exists.
    SSD_DEVICE int sums_in_stage(int warp) const {
        return lane() % 16 * l.pitch + lane() / 16 * 16 + ((l.sums + warp * l.sums_step + 15) & ~15);
    }
    SSD_DEVICE bool has_slot() const { return lane() % 4 < l.n_pair; }
    SSD_DEVICE int slot() const { return lane_row() * l.n_pair + lane() % 4; }
    SSD_DEVICE float4 * total(int tile) const { return shared_at<float4>(l.totals) + tile * l.tile_slots() + slot(); }
    SSD_DEVICE float4 * partial(int tile, int of_split) const {
        const int64_t number = (int64_t(group) * (l.most_tiles + 1) + tile) * l.n_split + of_split;
        return job.at<float4>(l.partials) + number * l.tile_slots() + slot();
    }

    const Job<Layout> & job;
    const Layout & l;
    int group, split, first_row, n_row, first_panel, end_panel;
};

class Producer : Block {
  public:
    SSD_DEVICE explicit Producer(const Block & block)
        : Block(block), row_bytes(int(job.weights.row_bytes)),
          apart(job.is_paired() ? job.up_weights - job.weights.data : 8 * row_bytes) {}

    SSD_DEVICE void run() const {
        Ring ring{l};
#pragma unroll 1
        for (int panel = first_panel; panel < end_panel; panel += l.n_warp) {
            const int begin = panel * l.panel_bytes;
            const int bytes = lesser(lesser(panel + l.n_warp, end_panel) * l.panel_bytes, row_bytes) - begin;
            const char * rows = job.weights.data + first_row * job.weights.row_bytes + begin;
#pragma unroll 1
            for (int left = n_row; left > 0; left -= tile_rows(), rows += tile_rows() * row_bytes, ring.advance()) {
                ptx::barrier_wait(ring.empty(), ring.parity ^ 1);
                ptx::proxy_fence_shared();
                const bool ends_matrix = left == tile_rows() && group == l.n_group - 1;
                !l.has_tma                          ? copy_by_lanes(ring, rows, bytes, left)
                : left < tile_rows() || ends_matrix ? copy_rows(ring, rows, bytes, left)
                                                    : copy_tile(ring, rows, bytes);
                __syncwarp();
            }
        }
        if (!l.has_tma) {
            finish_copies();
        }
    }

  private:
    SSD_DEVICE const char * row_of(const char * rows, int r) const { return rows + r % 8 * row_bytes + r / 8 * apart; }
    SSD_DEVICE bool exists(int r, int left) const { return (job.is_paired() ? r % 8 : r) < left; }
    SSD_DEVICE static int skew(const char * row) { return uintptr_t(row) % 16; }

    // One size for all rows keeps this short. It may read a little of the row after.
    SSD_DEVICE void copy_tile(const Ring & ring, const char * rows, int bytes) const {
        if (ptx::elect_one()) {
            const int size = (bytes + l.most_skew + 15) & ~15, pitch = l.pitch;
            const uint32_t full = ring.full();
            const uint64_t policy = ptx::evict_first();
            ptx::arrive_and_expect(full, TILE_ROWS * size);
            uint32_t to = ptx::shared_address(ring.stage());
            const char * row = rows;
            SSD_UNROLL
            for (int r = 0; r < TILE_ROWS; ++r, to += pitch) {
                ptx::copy_expected(to, reinterpret_cast<const char *>(uintptr_t(row) & ~uintptr_t(15)), size, full,
                                   policy);
                row = r == 7 ? rows + apart : row + row_bytes;
            }
        }
    }

    // Lane r issues the TMA copy of row r.
    SSD_DEVICE void copy_rows(const Ring & ring, const char * rows, int bytes, int left) const {
        if (const char * const row = row_of(rows, lane()); lane() < TILE_ROWS && exists(lane(), left)) {
            ptx::stream_bulk(ptx::shared_address(ring.stage()) + lane() * l.pitch, row - skew(row),
                             (skew(row) + bytes + 15) & ~15, ring.full());
        }
        __syncwarp();
        ptx::barrier_arrive(ring.full(), lane() == 0);
    }

    // Eight lanes share a row, and each has the same units of four rows.
    SSD_DEVICE void copy_by_lanes(const Ring & ring, const char * rows, int bytes, int left) const {
        const uint32_t to = ptx::shared_address(ring.stage()) + lane() / 8 * l.pitch;
        const char * from[4];
        int ends[4];
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            const char * const row = row_of(rows, 4 * i + lane() / 8);
            from[i] = row - skew(row);
            ends[i] = exists(4 * i + lane() / 8, left) ? skew(row) + bytes : 0;
        }
#pragma unroll 2
        for (int at = lane() % 8 * 16; at < bytes + l.most_skew; at += 8 * 16) {
            SSD_UNROLL
            for (int i = 0; i < 4; ++i) {
                if (at < ends[i]) {
                    ptx::copy_async(to + 4 * i * l.pitch + at, from[i] + at);
                }
            }
        }
        ptx::arrive_after_copies(ring.full());
    }

    int row_bytes;
    int64_t apart; // a tile's rows 0 and 8
};

// Rows past the block's last are stale bytes, and their sums are dropped.
template <bool IS_EXACT> class Consumer : Block {
  public:
    SSD_DEVICE Consumer(const Block & block, int warp) : Block(block), warp(warp) {}

    SSD_DEVICE void run() const {
        const Activations & a = job.activations;
        if (lane() < MOST_TOKENS) {
            squares(warp)[lane()] = 0;
        }
        __syncwarp();
        prefetch_norm(a);
        Ring ring{l};
        ptx::await_previous_launch();
#pragma unroll 1
        for (int first = first_panel; first < end_panel; first += l.n_warp) {
            if (first + warp >= end_panel) {
                return for_tiles(ring, [](char *) {});
            }
            if constexpr (IS_EXACT) {
                using W = WeightType;
                job.weights.type == W::F16    ? exact_pass<W::F16>(ring, first)
                : job.weights.type == W::BF16 ? exact_pass<W::BF16>(ring, first)
                                              : exact_pass<W::F8_E4M3>(ring, first);
            } else {
                Operand x;
                encode(a, first + warp, wants_interleaved(job.weights.type),
                       shared_at<char>(l.buffers + warp * BUFFER_BYTES), squares(warp), x);
                with_device_format<&WeightFormat::is_quantized>(job.weights.type, [&](auto format) {
                    multiply_tiles(ring, first, Multiplier<decltype(format)>(x, job.weights, first + warp));
                });
            }
        }
    }

  private:
    template <WeightType TYPE> SSD_DEVICE void exact_pass(Ring & ring, int first) const {
        const ExactEngine<TYPE> engine(job.activations, first + warp, squares(warp));
        multiply_tiles(ring, first,
                       [&](const char * row, const char * second_row) { return engine.multiply(row, second_row); });
    }

    // `first` is the pass's first panel.
    template <class Multiply> SSD_DEVICE void multiply_tiles(Ring & ring, int first, Multiply multiply) const {
        const uint32_t start = uint32_t(first_row + lane_row()) * uint32_t(job.weights.row_bytes);
        const int row = lane_row() * l.pitch + (start + first * l.panel_bytes) % 16 + warp * l.panel_bytes;
        const int own = sums_in_stage(warp);
        for_tiles(ring, [&](char * stage) {
            const float4 sums = multiply(stage + row, stage + row + 8 * l.pitch);
            __syncwarp();
            *reinterpret_cast<float4 *>(stage + own) = sums;
        });
    }

    template <class Use> SSD_DEVICE void for_tiles(Ring & ring, Use use) const {
#pragma unroll 1
        for (int left = n_tile(); left > 0; --left, ring.advance()) {
            char * const stage = ring.stage();
            ptx::barrier_wait(ring.full(), ring.parity);
            use(stage);
            __syncwarp();
            ptx::barrier_arrive(ring.done(), lane() == 0);
        }
    }

    int warp;
};

class Reducer : Block {
  public:
    SSD_DEVICE explicit Reducer(const Block & block) : Block(block) {}

    SSD_DEVICE void run() const {
        Ring ring{l};
        ptx::await_previous_launch();
#pragma unroll 1
        for (int first = first_panel; first < end_panel; first += l.n_warp) {
            pass(ring, lesser(end_panel - first, l.n_warp), first == first_panel, first + l.n_warp >= end_panel);
        }
        if (has_norm() && has_slot()) {
            *(l.n_split > 1 ? partial(l.most_tiles, split) : total(l.most_tiles)) = sum_of_squares();
        }
        __syncwarp();
        if (lane() == 0) {
            const unsigned last = l.n_split - 1;
            is_last() = last == 0 || ptx::draw_ticket(job.context.tickets + l.first_ticket + group, last) == last;
        }
    }

  private:
    // One warp must keep up with all the others, so little is left inside the loop.
    SSD_DEVICE void pass(Ring & ring, int n_busy, bool is_first, bool is_final) const {
        const bool leaves = is_final && l.n_split > 1, stores = has_slot();
        const int step = l.tile_slots();
        float4 *own = total(0), *in_scratch = partial(0, split), parts[MOST_WARPS] = {};
        int offsets[MOST_WARPS];
        SSD_UNROLL
        for (int warp = 0; warp < MOST_WARPS; ++warp) {
            offsets[warp] = sums_in_stage(warp);
        }
#pragma unroll 1
        for (int left = n_tile(); left > 0; --left, own += step, in_scratch += step * l.n_split, ring.advance()) {
            float4 sum = stores && !is_first ? *own : float4{};
            const char * const stage = ring.stage();
            ptx::barrier_wait(ring.done(), ring.parity);
            SSD_UNROLL
            for (int warp = 0; warp < MOST_WARPS; ++warp) {
                if (warp < n_busy) {
                    parts[warp] = *reinterpret_cast<const float4 *>(stage + offsets[warp]);
                }
            }
            SSD_UNROLL
            for (const float4 & part : parts) {
                add(sum, part);
            }
            if (stores) {
                leaves ? __stcg(in_scratch, sum) : void(*own = sum);
            }
            __syncwarp();
            ptx::barrier_arrive(ring.empty(), lane() == 0);
        }
    }

    SSD_DEVICE float4 sum_of_squares() const {
        float4 sum{};
        SSD_UNROLL
        for (int warp = 0; warp < MOST_WARPS; ++warp) {
            const float2 own = warp < l.n_warp ? reinterpret_cast<const float2 *>(squares(warp))[lane() % 4] : float2{};
            add(sum, {own.x, own.y, 0, 0});
        }
        return sum;
    }
};

// The consumers and the reducer take a group's tiles in turn. A lane's value 2r + j is row r and token 2q + j.
class Finisher : Block {
  public:
    SSD_DEVICE explicit Finisher(const Block & block) : Block(block), e(job.epilogue) {}

    // What is added to its first tile is on its way while it waits for the sums.
    SSD_DEVICE void run(int warp) const {
        const int n_finisher = l.n_warp + 1;
        Addends addends = addends_of(warp);
        float factors[2];
        SSD_UNROLL
        for (int j = 0; j < 2; ++j) {
            factors[j] = (e.scales ? *e.scales : 1) * (exists(0, j) ? gate_of_token(job.activations, token(j)) : 1);
        }
        __syncwarp();
        ptx::named_wait(1, n_finisher * WARP);
        if (!is_last() || !has_slot() || warp >= n_tile()) {
            return;
        }
        float4 sum = sum_of(warp);
        if (has_norm()) {
            const float4 all = sum_of(l.most_tiles);
            const float mean = ptx::reciprocal(float(job.weights.n_column));
            factors[0] *= rsqrtf(fmaf(all.x, mean, job.activations.epsilon));
            factors[1] *= rsqrtf(fmaf(all.y, mean, job.activations.epsilon));
        }
#pragma unroll 1
        for (int tile = warp;;) {
            store(tile, {{sum.x * factors[0], sum.y * factors[1], sum.z * factors[0], sum.w * factors[1]}}, addends);
            if ((tile += n_finisher) >= n_tile()) {
                return;
            }
            addends = addends_of(tile);
            sum = sum_of(tile);
        }
    }

  private:
    struct Addends {
        Quad biases, residual, second_residual;
    };

    SSD_DEVICE int token(int i) const { return lane() % 4 * 2 + i % 2; }
    SSD_DEVICE int row(int tile, int i) const { return first_row + tile * tile_rows() + lane_row() + i / 2 * 8; }
    SSD_DEVICE int64_t place(int tile, int i) const { return int64_t(token(i)) * job.weights.n_row + row(tile, i); }
    SSD_DEVICE bool exists(int tile, int i) const {
        return token(i) < job.activations.n_token && row(tile, i) < first_row + n_row;
    }

    SSD_DEVICE Addends addends_of(int tile) const {
        const auto load = [&](const float * values, bool has_tokens) {
            return make_quad([&](int i) {
                return values && exists(tile, i) ? __ldcg(values + (has_tokens ? place(tile, i) : row(tile, i))) : 0;
            });
        };
        return {load(e.biases, false), load(e.residual, true), load(e.second_residual, true)};
    }

    SSD_DEVICE float4 sum_of(int tile) const {
        if (l.n_split == 1) {
            return *total(tile);
        }
        const float4 * const first = partial(tile, 0);
        float4 sum{}, parts[MOST_SPLITS];
        SSD_UNROLL
        for (int i = 0; i < MOST_SPLITS; ++i) {
            parts[i] = i < l.n_split ? __ldcg(first + i * l.tile_slots()) : float4{};
        }
        SSD_UNROLL
        for (const float4 & part : parts) {
            add(sum, part);
        }
        return sum;
    }

    SSD_DEVICE void store(int tile, const Quad & sums, const Addends & addends) const {
        SSD_UNROLL
        for (int i = 0; i < 4; ++i) {
            if (exists(tile, i) && !job.is_paired()) {
                e.out[place(tile, i)] =
                    fmaf(sums[i] + addends.biases[i] + addends.residual[i], e.factor, addends.second_residual[i]);
            } else if (exists(tile, i) && i < 2) {
                e.out[place(tile, i)] = of_gate(e.glu, sums[i]) * of_up(e.glu, sums[i % 2 + 2]);
            }
        }
    }

    const Epilogue & e;
};

// An idle block holds its place until the next launch has started, but for less time than the others work. If it ended
// at once, two of that launch's blocks would get its SM.
SSD_DEVICE void idle(const Layout & l) {
    constexpr int FIRST_CYCLES = 4000, STAGE_CYCLES = 600, MOST_CYCLES = 14000;
    ptx::await_previous_launch();
    ptx::pause(lesser(FIRST_CYCLES + STAGE_CYCLES * l.n_pass * l.most_tiles, int(MOST_CYCLES)));
}

// Every cut has the same bound on its registers. A block with more for each thread would not always fit
// beside one with more warps, and then launches put two blocks on half the SMs.
template <bool IS_EXACT>
__global__ void __launch_bounds__((MOST_WARPS + 2) * WARP, 2) few_kernel(const __grid_constant__ Parts<Layout> parts) {
    if (!HAS_ASYNC_COPIES) {
        return;
    }
    const int part = parts.part_of(blockIdx.x), own = warp();
    const Job<Layout> & job = parts.jobs[part];
    const Layout & l = job.layout;
    if (int(threadIdx.x) < l.n_stage) {
        const Ring ring{l, int(threadIdx.x)};
        ptx::barrier_init(ring.full(), l.has_tma ? 1 : WARP);
        ptx::barrier_init(ring.done(), l.n_warp);
        ptx::barrier_init(ring.empty(), 1);
        ptx::proxy_fence_shared();
    }
    __syncthreads();
    ptx::release_next_launch();
    if (int(blockIdx.x) >= parts.n_block) {
        return idle(parts.jobs[0].layout);
    }
    const Block block(job, blockIdx.x - parts.first_blocks[part]);
    if (own > l.n_warp) {
        return Producer(block).run();
    }
    own < l.n_warp ? Consumer<IS_EXACT>(block, own).run() : Reducer(block).run();
    Finisher(block).run(own);
}

} // namespace
} // namespace ssd::matmul::few

void ssd::matmul::run(Jobs<few::Layout> jobs, bool) {
    Parts<few::Layout> parts;
    int shared_bytes = 0;
    for (const Job<few::Layout> & job : jobs) {
        parts.add(job, job.layout.n_block());
        shared_bytes = greater(shared_bytes, job.layout.shared_bytes);
    }
    jobs[0]
        .grid(parts.n_block, (jobs[0].layout.n_warp + 2) * WARP, shared_bytes)
        .run(jobs[0].layout.is_exact ? few::few_kernel<true> : few::few_kernel<false>, parts);
}
