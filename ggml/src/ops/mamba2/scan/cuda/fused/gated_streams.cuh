// A compute warp's streams in a gated scan, where x, z and y are BF16. Lane 4g + q has the channels 2g and 2g + 1 of
// its tokens as one word.

#pragma once

#include "arch/ptx/copy.cuh"
#include "ops/mamba2/scan/cuda/fused/convolution.cuh"
#include "ops/mamba2/scan/cuda/fused/readiness.cuh"

namespace ssd::cuda::fused {

// Of one of a gate's vectors.
SSD_DEVICE float value_or_zero(const ggml_ssd_rows & vector, int head) {
    return vector.data ? load_value(vector, head) : 0;
}

// Two chunks of x and one of z are on their way. Each fetch commits one group of copies, so that they can be counted.
class GatedStreams {
  public:
    static constexpr bool HAS_SNAPSHOTS = true;

    SSD_DEVICE GatedStreams(const Launch & launch, const Work & work, int column, char * memory)
        : p(launch.problem), work(work), column(column), memory(memory), D(value_or_zero(p.gate.D, work.head)) {
        fetch(p.gate.z, work.first_output, Z_BUFFER);
        fetch(p.x, work.begin, 0);
        fetch(p.x, work.begin + 1, 1);
    }

    SSD_DEVICE void take(Tile (&x)[CHUNK_TILES], int c) const {
        const int buffer = (c - work.begin) & 1;
        await();
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            x[i] = make_tile([&](int r, int j) { return value(buffer, i, r, j); });
        }
        fetch(p.x, c + 2, buffer);
    }

    SSD_DEVICE void store(Tile (&y)[CHUNK_TILES], const Tile (&x)[CHUNK_TILES], int c) const {
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            y[i] = add_skip(y[i], D, x[i]);
        }
        if (p.gate.z.data) {
            await();
            SSD_UNROLL
            for (int i = 0; i < CHUNK_TILES; ++i) {
                y[i] = make_tile([&](int r, int j) { return y[i](r, j) * silu(value(Z_BUFFER, i, r, j)); });
            }
        }
        fetch(p.gate.z, c + 1, Z_BUFFER);

        const Chunk chunk = work.seq.chunk(c);
        char * row = address(p.y, chunk.start + lane_column(), 2 * lane_row());
        SSD_UNROLL
        for (int i = 0; i < 4 * CHUNK_TILES; ++i) {
            ptx::store_word(row, round_pair<GGML_SSD_BF16>(y[i / 4](0, i % 4), y[i / 4](1, i % 4)),
                            i / 4 * TILE + i % 4 < chunk.n_token - lane_column());
            row = ptx::advance(row, 2 * int(p.y.stride_token), i % 4 == 3 ? TILE - 3 : 1);
        }
    }

    SSD_DEVICE void start(const Launch &) const {}
    SSD_DEVICE void finish() const { ptx::copy_wait<0>(); }

  private:
    // Each four rows are followed by a gap, so that a tile's loads hit every bank.
    static constexpr int ROW_BYTES = 2 * TILE, GROUP_BYTES = 5 * ROW_BYTES, BYTES = CHUNK / 4 * GROUP_BYTES;
    static constexpr int Z_BUFFER = 2;
    static_assert(3 * BYTES <= 2 * INPUT_BYTES);

    SSD_DEVICE static constexpr int place(int row) { return row / 4 * GROUP_BYTES + row % 4 * ROW_BYTES; }

    SSD_DEVICE char * address(const ggml_ssd_rows & rows, int token, int channel) const {
        return static_cast<char *>(rows.data) + 2 * (work.seq.offset(rows, token) + column + channel);
    }

    SSD_DEVICE float value(int buffer, int tile, int r, int j) const {
        const char * const own = memory + lane() % 4 * GROUP_BYTES + 4 * lane_row();
        const uint32_t pair = *reinterpret_cast<const uint32_t *>(own + buffer * BYTES + place(tile * TILE + j));
        return r ? from_bf16(pair).y : from_bf16(pair).x;
    }

    SSD_DEVICE static void await() {
        ptx::copy_wait<1>();
        __syncwarp();
    }

    SSD_DEVICE void fetch(const ggml_ssd_rows & rows, int c, int buffer) const {
        __syncwarp();
        if (c < work.end && rows.data) {
            const Chunk chunk = work.seq.chunk(c);
            const int row = lane() / 2, half = lane() % 2;
            const uint32_t to = ptx::shared_address(memory) + buffer * BYTES + place(row) + 16 * half;
            char * from = address(rows, chunk.start + row, 8 * half);
            SSD_UNROLL
            for (int token = 0; token < CHUNK; token += TILE) {
                ptx::copy_async_ahead<128>(to + place(token), from, token + row < chunk.n_token);
                from = ptx::advance(from, 2 * int(rows.stride_token), TILE);
            }
        }
        ptx::copy_commit();
    }

    const ScanProblem & p;
    const Work & work;
    const int column; // of the warp's first channel in a row
    char * const memory;
    const float D;
};

} // namespace ssd::cuda::fused
