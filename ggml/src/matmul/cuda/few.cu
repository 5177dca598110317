// out = epilogue(prologue(activations) weights^T) for up to 8 tokens, in one launch that reads the weights once. few.h
// has the tiling.
//
// A producer warp brings tiles through a ring, and starts before the launch before this one has ended. Each consumer
// warp encodes its own panel into registers, so nothing waits for the whole block before the loop. It leaves each
// tile's sums in the stage, from where few_ends.cuh takes them.
//
// All that runs before the first tile or after the last delays the next launch, by a microsecond for every few hundred
// instructions.

#include "matmul/cuda/few_ends.cuh"
#include "matmul/cuda/few_engines.cuh"
#include "matmul/cuda/few_exact.cuh"

namespace ssd::matmul::few {
namespace {

class Producer : Block {
  public:
    SSD_DEVICE explicit Producer(const Block & block)
        : Block(block), row_bytes(int(job.weights.row_bytes)),
          apart(job.is_paired() ? job.up_weights - job.weights.data : 8 * row_bytes) {}

    SSD_DEVICE void run() const {
        Ring ring{l};
        const int begin = l.panels.first(split) * l.panel_bytes;
        const int bytes = lesser(n_panel() * l.panel_bytes, row_bytes - begin);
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
    SSD_DEVICE Consumer(const Block & block, int warp)
        : Block(block), warp(warp), panel(l.panels.first(split) + warp) {}

    SSD_DEVICE void run() const {
        using W = WeightType;
        prefetch_norm(job.activations);
        if (warp >= n_panel()) {
            ptx::await_previous_launch();
        } else if constexpr (IS_EXACT) {
            job.weights.type == W::F16    ? run_exact<W::F16>()
            : job.weights.type == W::BF16 ? run_exact<W::BF16>()
                                          : run_exact<W::F8_E4M3>();
        } else {
            Operand x;
            encode(job.activations, panel, wants_interleaved(job.weights.type),
                   shared_at<char>(l.buffers + warp * BUFFER_BYTES), squares(warp), x);
            with_quantized_format(job.weights.type, [&](auto format) {
                multiply_tiles(Multiplier<decltype(format)>(x, job.weights, panel));
            });
        }
    }

  private:
    template <WeightType TYPE> SSD_DEVICE void run_exact() const {
        ptx::await_previous_launch();
        const ExactEngine<TYPE> engine(job.activations, panel, squares(warp));
        multiply_tiles([&](const char * row, const char * second_row) { return engine.multiply(row, second_row); });
    }

    template <class Multiply> SSD_DEVICE void multiply_tiles(Multiply multiply) const {
        const uint32_t start = uint32_t(first_row + lane_row()) * uint32_t(job.weights.row_bytes);
        const int row = lane_row() * l.pitch + (start + (panel - warp) * l.panel_bytes) % 16 + warp * l.panel_bytes;
        const int own = sums_in_stage(warp);
        Ring ring{l};
#pragma unroll 1
        for (int left = n_tile(); left > 0; --left, ring.advance()) {
            char * const stage = ring.stage();
            ptx::barrier_wait(ring.full(), ring.parity);
            const float4 sums = multiply(stage + row, stage + row + 8 * l.pitch);
            __syncwarp();
            *reinterpret_cast<float4 *>(stage + own) = sums;
            __syncwarp();
            ptx::barrier_arrive(ring.done(), lane() == 0);
        }
    }

    int warp, panel;
};

// An idle block holds its place until the next launch has started, but for less time than the others work. If it ended
// at once, two of that launch's blocks would get its SM.
SSD_DEVICE void idle(const Layout & l) {
    constexpr int FIRST_CYCLES = 3000, STAGE_CYCLES = 600, MOST_CYCLES = 14000;
    ptx::await_previous_launch();
    ptx::pause(lesser(FIRST_CYCLES + STAGE_CYCLES * l.most_tiles, int(MOST_CYCLES)));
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
    ptx::release_next_launch();
    if (int(blockIdx.x) >= parts.n_block) {
        return idle(parts.jobs[0].layout);
    }
    const Block block(job, blockIdx.x - parts.first_blocks[part]);
    if (int(threadIdx.x) < l.n_stage) {
        const Ring ring{l, int(threadIdx.x)};
        ptx::barrier_init(ring.full(), l.has_tma ? 1 : WARP);
        ptx::barrier_init(ring.done(), block.n_panel());
        ptx::barrier_init(ring.empty(), 1);
        ptx::proxy_fence_shared();
    }
    __syncthreads();
    if (own > l.n_warp) {
        return Producer(block).run();
    }
    own < l.n_warp ? Consumer<IS_EXACT>(block, own).run() : Reducer(block).run();
    Finisher(block).run();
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
