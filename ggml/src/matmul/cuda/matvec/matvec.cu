// A product in one launch, dense or of experts, for which each token reads the weights by itself.
//
// A block has a run of whole rows, which are adjacent in memory. One warp brings them through a ring of stages, and
// starts before the launch before this one has ended. The others round the token. Each of their threads keeps one slice
// of it in registers, and multiplies the same columns of each row by that, in integers. Sums have a fixed order.

#include "arch/ptx/copy.cuh"
#include "arch/stage_ring.cuh"
#include "matmul/cuda/matvec/slices.cuh"
#include "matmul/cuda/routing.cuh"
#include "runtime/cuda/chained.h"

namespace ssd::matmul::matvec {
namespace {

using Job = ChainedJob<Layout>;

// What the warps of a block have in common.
struct Block {
    using Barriers = StageRing<0>;

    SSD_DEVICE explicit Block(const Job & job) : job(job), p(job.layout), row_bytes(int(job.weights.row_bytes)) {
        const int least = job.weights.n_row / p.n_block, n_longer = job.weights.n_row % p.n_block;
        const int number = blockIdx.x % p.n_block;
        output = blockIdx.x / p.n_block;
        first_row = number * least + lesser(number, n_longer);
        n_row = least + (number < n_longer);
    }

    SSD_DEVICE Barriers barriers() const { return {nullptr, p.n_stage, dynamic_shared() + p.barriers + 16}; }
    SSD_DEVICE uint32_t token_is_read() const { return ptx::shared_address(dynamic_shared()) + p.barriers; }
    SSD_DEVICE int assignment(int segment) const { return output * p.n_segment + segment; }

    SSD_DEVICE const char * rows_of(const Expert & expert) const {
        return job.weights.data + expert.id * job.weights.expert_bytes + first_row * job.weights.row_bytes;
    }

    // A stage keeps its rows' place within 16 bytes.
    SSD_DEVICE char * staged(int stage, int segment) const {
        return dynamic_shared() + (stage * p.n_segment + segment) * p.segment_bytes;
    }

    const Job & job;
    const Layout & p;
    int row_bytes, output, first_row, n_row;
};

// A lane answers for a segment. With no TMA, the whole warp copies each in turn.
class Fetcher : Block {
  public:
    SSD_DEVICE explicit Fetcher(const Block & block) : Block(block) {}

    SSD_DEVICE void run() const {
        const char * const rows = rows_of(Expert(job, assignment(lesser(lane(), p.n_segment - 1))));
        Barriers ring = barriers();
        int first = 0;
        const auto fetch_until = [&](int end) {
#pragma unroll 1
            for (; first < end; first += p.stage_rows, ring.advance()) {
                const char * const start = rows + first * row_bytes;
                const int within = uintptr_t(start) % 16;
                ring.await_empty();
                fetch(ring, start - within, (within + lesser(p.stage_rows, n_row - first) * row_bytes + 15) & ~15);
            }
        };
        fetch_until(lesser(p.n_early * p.stage_rows, n_row));
        ptx::barrier_wait(token_is_read(), 0);
        ptx::release_next_launch();
        fetch_until(n_row);
        if (!p.has_tma) {
            ptx::copy_commit();
            ptx::copy_wait<0>();
        }
    }

  private:
    SSD_DEVICE void fetch(const Barriers & ring, const char * from, int bytes) const {
        if (p.has_tma) {
            if (lane() < p.n_segment) {
                ptx::stream_bulk(ptx::shared_address(staged(ring.number(), lane())), from, bytes, ring.full());
            }
            return ptx::barrier_arrive(ring.full());
        }
        for (int segment = 0; segment < p.n_segment; ++segment) {
            const uint32_t to = ptx::shared_address(staged(ring.number(), segment));
            const auto source = reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, uintptr_t(from), segment));
            for (int at = 16 * lane(), end = __shfl_sync(ALL_LANES, bytes, segment); at < end; at += 16 * WARP) {
                ptx::copy_async(to + at, source + at, true);
            }
        }
        ptx::arrive_after_copies(ring.full());
    }
};

// A thread that has no slice or no rows stands in for the last that has.
class Multiplier : Block {
  public:
    SSD_DEVICE explicit Multiplier(const Block & block) : Block(block), a(job.activations) {
        const int line = threadIdx.x / p.row_threads;
        segment = line % p.n_segment;
        abreast = line / p.n_segment;
        within = threadIdx.x % p.row_threads;
        slice = lesser(within, a.n_column / QUARTER - 1);
    }

    SSD_DEVICE void run() const {
        const Epilogue & e = job.epilogue;
        const int64_t source = assignment(0) / job.sharing;
        const SliceEncoder encoder{a.data + source * a.stride,
                                   a.factor + source * a.factor_stride,
                                   p.n_segment * a.n_column,
                                   p.n_warp * WARP,
                                   reinterpret_cast<Slice *>(dynamic_shared() + p.slices),
                                   reinterpret_cast<float *>(dynamic_shared() + p.squares)};
        // A thread finishes one row.
        const bool finishes = threadIdx.x < n_row;
        const int64_t at = int64_t(output) * job.weights.n_row + first_row + threadIdx.x;
        for (int team = p.row_teams(); finishes && team < p.partial_pitch; ++team) {
            parts(threadIdx.x)[team] = 0;
        }
        if (a.prologue == Prologue::NORM && blockIdx.x == 0 && threadIdx.x == 0) {
            ptx::prefetch_bulk(a.factor, 4 * a.n_column);
        }
        const Expert expert(job, assignment(segment));
        const float * const scale = e.scales ? e.scales + expert.id : nullptr;
        ptx::await_previous_launch();

        encoder.run(a.prologue);
        const float residual = finishes && e.residual ? e.residual[at] : 0;
        const float second_residual = finishes && e.second_residual ? e.second_residual[at] : 0;
        const float factor = expert.weight * (scale ? *scale : 1);
        if (job.snapshot.is_due && first_row == 0 && threadIdx.x == 0) {
            take_snapshot(job, output);
            __threadfence();
        }
        sync();
        ptx::release_next_launch(); // only now, if it took the snapshot
        HeldSlice token(encoder.slices[segment * (a.n_column / QUARTER) + slice]);
        token.multiply(factor * (a.prologue == Prologue::NORM ? norm_factor(a, encoder.squares, slice) : 1));
        if (p.n_early < p.n_stage) { // a stage lies over the slices
            ptx::proxy_fence_shared();
        }
        ptx::barrier_arrive(token_is_read()); // racecheck follows only a reader's own arrival

        with_device_format<&WeightFormat::is_quantized>(job.weights.type, [&](auto format) {
            multiply<decltype(format)>(token, uint32_t(uintptr_t(rows_of(expert))), slice < within || expert.is_void);
        });
        sync();
        if (finishes) {
            e.out[at] = fmaf(sum_of_row() + residual, e.factor, second_residual);
        }
    }

  private:
    SSD_DEVICE void sync() const { ptx::named_wait(1, p.n_warp * WARP); }
    SSD_DEVICE float * parts(int row) const {
        return reinterpret_cast<float *>(dynamic_shared() + p.partials) + row * p.partial_pitch;
    }

    // TMA is the next to write the stage, and an arrival alone does not order this warp's loads before that.
    SSD_DEVICE static void release(uint32_t barrier) {
        ptx::proxy_fence_shared();
        __syncwarp();
        ptx::barrier_arrive(barrier, lane() == 0);
    }

    // Leaves each team's sum for each row in the parts. Rows past the block's last are stale bytes, and are dropped.
    template <class Format> SSD_DEVICE void multiply(const HeldSlice & token, uint32_t address, bool is_void) const {
        const int own = lesser(abreast, p.parallel_rows - 1) * PASS_ROWS, pass_rows = PASS_ROWS * p.parallel_rows;
        const bool keeps_second = lane() & 4, stores = lane() % 4 == 0 && abreast < p.parallel_rows;
        float * part = parts(own + keeps_second) + (segment * p.row_threads + within) / TEAM_LANES;
        const int n_stored = stores ? n_row - own - keeps_second : 0;

        Barriers ring = barriers();
        for (int first = 0; first < n_row; ring.advance()) {
            const char * row = staged(ring.number(), segment) + (address + first * row_bytes) % 16 + own * row_bytes;
            ring.await_full();
#pragma unroll 1
            for (const int end = lesser(first + p.stage_rows, n_row); first < end; first += pass_rows) {
                const float x = token.dot<Format>(row, slice, job.weights.codebook);
                const float y = token.dot<Format>(row + row_bytes, slice, job.weights.codebook);
                const float kept = keeps_second ? y : x, given = keeps_second ? x : y;
                const float sum = row_sum((is_void ? 0 : kept) + __shfl_xor_sync(ALL_LANES, is_void ? 0 : given, 4));
                if (first < n_stored) {
                    *part = sum;
                }
                row += pass_rows * row_bytes;
                part += pass_rows * p.partial_pitch;
            }
            release(ring.empty());
        }
    }

    SSD_DEVICE float sum_of_row() const {
        Quad sums{};
#pragma unroll 4
        for (int team = 0; team < p.row_teams(); team += 4) {
            const Quad v = Quad::at(parts(threadIdx.x) + team);
            sums = {{sums[0] + v[0], sums[1] + v[1], sums[2] + v[2], sums[3] + v[3]}};
        }
        float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        const Epilogue & e = job.epilogue;
#pragma unroll 1
        for (int each = 0; e.biases && each < p.n_segment; ++each) {
            const Expert expert(job, assignment(each));
            sum += expert.is_void ? 0 : expert.weight * e.biases[expert.id * e.bias_stride + first_row + threadIdx.x];
        }
        return sum;
    }

    const Activations & a;
    int segment, abreast, within, slice;
};

__global__ void __launch_bounds__(MOST_WARPS * WARP) matvec_kernel(const __grid_constant__ Job job) {
    if (!HAS_ASYNC_COPIES) {
        return;
    }
    const Block block(job);
    if (threadIdx.x == 0) {
        block.barriers().init(WARP, job.layout.n_warp);
        ptx::barrier_init(block.token_is_read(), job.layout.n_warp * WARP);
        ptx::proxy_fence_shared();
    }
    __syncthreads();
    job.snapshot.is_due ? ptx::await_previous_launch() : ptx::release_next_launch();
    if (block.output >= job.layout.n_output) {
        return ptx::await_previous_launch();
    }
    warp() < job.layout.n_warp ? Multiplier(block).run() : Fetcher(block).run();
}

} // namespace

} // namespace ssd::matmul::matvec

namespace ssd::matmul {

void run(const matvec::Layout & l, const Problem & problem, const Plan &, bool, const Context & c) {
    matvec::Job job(problem, l, c);
    if (!problem.snapshot.is_due) {
        job.read_snapshot();
    }
    const bool sums_apart = problem.epilogue.is_summed && l.n_segment == 1;
    job.epilogue.out = sums_apart ? job.epilogue.raw : job.epilogue.out;
    chained(l.link, l.n_block * l.n_output, (l.n_warp + 1) * WARP, l.shared_bytes, c.stream)
        .run(matvec::matvec_kernel, job);
    if (sums_apart) {
        add_up_experts(problem, nullptr, chained({l.link.dependent_launch, 0, 0}, 1, 0, 0, c.stream));
    }
}

} // namespace ssd::matmul
