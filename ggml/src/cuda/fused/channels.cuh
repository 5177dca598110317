// A compute warp's 16 channels on their way from and to global memory. Its tiles have a row for each channel, and lane
// 4g + q has the adjacent channels 2g and 2g + 1.
//
// The main loop must fit the SM's instruction cache, so what handles other types and alignments is kept short, not
// fast.

#pragma once

#include "cuda/fused/readiness.cuh"
#include "cuda/ptx/copy.cuh"

namespace ssd::cuda::fused {

// One lane's column of a tensor, within a sequence.
class Column {
  public:
    SSD_DEVICE Column(const ggml_ssd_rows & rows, const Sequence & seq, int token, int column)
        : rows(rows), first(seq.offset(rows, token) + column), base(static_cast<float *>(rows.data) + first),
          stride(int(rows.stride_token) * 4) {}

    // For plain rows. Callers step from row to row: the compiler would hold each multiple of the stride in registers.
    SSD_DEVICE char * chunk_start(const Chunk & chunk) const {
        return after(reinterpret_cast<char *>(base), chunk.start);
    }
    SSD_DEVICE char * after(char * start, int token) const { return ptx::advance(start, stride, token); }

    // For any rows.
    SSD_DEVICE int64_t offset(int token) const { return first + token * rows.stride_token; }

    const ggml_ssd_rows & rows;

  private:
    int64_t first;
    float * base;
    int stride;
};

// Streams a warp's inputs through two buffers of its own: x for each chunk, or in a mixer x and then z.
template <bool MIXER> class InputStream {
  public:
    SSD_DEVICE InputStream(const Launch & launch, const Work & work, int column, char * buffers)
        : launch(launch), p(launch.problem), work(work), is_plain(MIXER || launch.plain_x), column(column),
          x_column(p.x, work.seq, lane_row(), column + lane_column()),
          written(buffers + place(lane_row() + 4) + lane_column() * 4),
          read(buffers + place(lane_column() + 4) + lane_row() * 8), buffers(buffers) {
        fetch_x(work.begin, 0);
        if constexpr (MIXER) {
            fetch_z(work.begin);
            if (lane() < TILE) {
                Quad::at(p.conv.weights + (column + lane()) * CONV_WIDTH).store(weights(lane()));
                *bias(lane()) = p.conv.bias[column + lane()];
            } else if (lane() == TILE) {
                *skip_factor() = p.D[work.head];
            }
        } else {
            fetch_x(work.begin + 1, 1);
        }
    }

    SSD_DEVICE void take_x(Tile (&x)[CHUNK_TILES], int c) {
        const int buffer = MIXER ? 0 : (c - work.begin) & 1;
        await_oldest();
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            x[i] = make_tile([&](int r, int j) { return MIXER ? convolve(i, r, j) : value(buffer, i, r, j); });
        }
        fetch_x(c + (MIXER ? 1 : 2), buffer);
    }

    // y = (y + D x) silu(z)
    SSD_DEVICE void gate(Tile (&y)[CHUNK_TILES], const Tile (&x)[CHUNK_TILES], int c) {
        await_oldest();
        const float D = *skip_factor();
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            y[i] = make_tile([&](int r, int j) { return fmaf(D, x[i](r, j), y[i](r, j)) * silu(value(1, i, r, j)); });
        }
        fetch_z(c + 1);
    }

  private:
    static constexpr int BUFFER_BYTES = Layout::input_bytes();

    // Row 4 is the chunk's first token. Each four rows are followed by a gap, so that a tile's loads hit every bank.
    SSD_DEVICE static constexpr int place(int row) { return row / 4 * Layout::FOUR_ROWS_BYTES + row % 4 * TILE * 4; }

    // A mixer has no registers for its constants, so they lie in rows that the buffers leave free.
    SSD_DEVICE float * bias(int channel) const { return reinterpret_cast<float *>(buffers) + channel; }
    SSD_DEVICE float * weights(int channel) const {
        return reinterpret_cast<float *>(buffers + BUFFER_BYTES) + channel * CONV_WIDTH;
    }
    SSD_DEVICE float * skip_factor() const { return weights(TILE); }

    // Column j of a tile may be as low as -3.
    SSD_DEVICE float value(int buffer, int tile, int r, int j) const {
        const float2 pair =
            *reinterpret_cast<const float2 *>(read + buffer * BUFFER_BYTES + place(tile * TILE + j + 4) - place(4));
        return r ? pair.y : pair.x;
    }

    SSD_DEVICE float convolve(int tile, int r, int j) const {
        const Quad taps = Quad::at(weights(2 * lane_row() + r));
        float sum = *bias(2 * lane_row() + r);
        SSD_UNROLL
        for (int tap = 0; tap < CONV_WIDTH; ++tap) {
            sum = fmaf(taps[tap], value(0, tile, r, j + tap - CONV_HISTORY), sum);
        }
        return silu(sum);
    }

    SSD_DEVICE static void await_oldest() {
        ptx::copy_wait<1>();
        __syncwarp();
    }

    SSD_DEVICE void copy_chunk(const Chunk & chunk, int buffer, int64_t bytes_from_x = 0) const {
        char * from = x_column.chunk_start(chunk) + bytes_from_x;
        const uint32_t to = ptx::shared_address(written) + buffer * BUFFER_BYTES;
        const int n_token = chunk.n_token - lane_row();
        SSD_UNROLL
        for (int token = 0; token < CHUNK; token += 8) {
            ptx::copy_async(to + place(token), from, token < n_token);
            from = x_column.after(from, 8);
        }
    }

    // Each fetch commits one group of copies, even past the last chunk, so the older of two is always the next to read.
    SSD_DEVICE void fetch_x(int c, int buffer) const {
        __syncwarp();
        if (c < work.end) {
            const Chunk chunk = work.seq.chunk(c);
            if (__builtin_expect(is_plain, true)) {
                copy_chunk(chunk, buffer);
            } else {
#pragma unroll 2
                for (int token = 0; token < CHUNK; token += 8) {
                    const bool is_real = token + lane_row() < chunk.n_token;
                    const Quad values = is_real ? load_values(p.x, x_column.offset(chunk.start + token)) : Quad{};
                    values.store(reinterpret_cast<float *>(written + buffer * BUFFER_BYTES + place(token)));
                }
            }
            if constexpr (MIXER) {
                fetch_earlier_tokens(chunk);
            }
        }
        ptx::copy_commit();
    }

    SSD_DEVICE void fetch_z(int c) const {
        __syncwarp();
        if (c < work.end) {
            copy_chunk(work.seq.chunk(c), 1, intptr_t(p.z.data) - intptr_t(p.x.data));
        }
        ptx::copy_commit();
    }

    // The lanes of the last three rows go on to the tokens before the chunk.
    SSD_DEVICE void fetch_earlier_tokens(const Chunk & chunk) const {
        const int token = chunk.start + lane_row() - 8;
        const bool is_mine = lane_row() >= 8 - CONV_HISTORY;
        char * const to = written - place(8);
        if (is_mine && token >= 0) {
            ptx::copy_async(ptx::shared_address(to), x_column.after(x_column.chunk_start(chunk), -8));
        }
        if (__builtin_expect(chunk.start < CONV_HISTORY, false)) {
            await_history(launch);
            __syncwarp();
            if (is_mine && token < 0) {
                Quad values;
                SSD_UNROLL
                for (int j = 0; j < 4; ++j) {
                    values.v[j] = p.conv.before_start(work.seq.index, token, column + lane_column() + j);
                }
                values.store(reinterpret_cast<float *>(to));
            }
        }
    }

    const Launch & launch;
    const ScanProblem & p;
    const Work & work;
    const bool is_plain;
    const int column; // of the warp's first channel in a row
    const Column x_column;
    char * const written; // this lane's first place in buffer 0
    const char * const read;
    char * const buffers;
};

class OutputStream {
  public:
    SSD_DEVICE OutputStream(const ggml_ssd_rows & rows, bool is_plain, const Sequence & seq, int column)
        : to(rows, seq, lane_column(), column + 2 * lane_row()), is_plain(is_plain) {}

    SSD_DEVICE void store(const Tile (&y)[CHUNK_TILES], const Chunk & chunk) const {
        const int n_token = chunk.n_token - lane_column();
        if (__builtin_expect(is_plain, true)) {
            char * row = to.chunk_start(chunk);
            SSD_UNROLL
            for (int i = 0; i < PAIRS; ++i) {
                ptx::store_pair(row, y[i / 4](0, i % 4), y[i / 4](1, i % 4), token(i) < n_token);
                row = to.after(row, token(i + 1) - token(i));
            }
            return;
        }
        float2 pairs[PAIRS]; // in local memory
        SSD_UNROLL
        for (int i = 0; i < PAIRS; ++i) {
            pairs[i] = {y[i / 4](0, i % 4), y[i / 4](1, i % 4)};
        }
#pragma unroll 1
        for (int i = 0; i < PAIRS && token(i) < n_token; ++i) {
            const int64_t offset = to.offset(chunk.start + token(i));
            store_value(to.rows, offset, pairs[i].x);
            store_value(to.rows, offset + 1, pairs[i].y);
        }
    }

  private:
    static constexpr int PAIRS = 4 * CHUNK_TILES;
    SSD_DEVICE static constexpr int token(int pair) { return pair / 4 * TILE + pair % 4; }

    const Column to;
    const bool is_plain;
};

} // namespace ssd::cuda::fused
