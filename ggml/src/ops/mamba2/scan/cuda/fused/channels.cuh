// A compute warp's 16 channels on their way from and to global memory. Its tiles have a row for each channel, and lane
// 4g + q has the adjacent channels 2g and 2g + 1.
//
// The main loop must fit the SM's instruction cache, so what handles other types and alignments is kept short, not
// fast.

#pragma once

#include "arch/ptx/copy.cuh"
#include "ops/mamba2/scan/cuda/fused/convolution.cuh"
#include "ops/mamba2/scan/cuda/fused/readiness.cuh"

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

// A warp's buffers for chunks of x or z. Each fetch commits one group of copies, even past the last chunk, so that the
// groups can be counted.
class InputBuffers {
  protected:
    SSD_DEVICE InputBuffers(const Launch & launch, const Work & work, int column, char * memory)
        : p(launch.problem), work(work), x_column(p.x, work.seq, lane_row(), column + lane_column()),
          written(memory + place(lane_row() + 4) + lane_column() * 4),
          read(memory + place(lane_column() + 4) + lane_row() * 8) {}

    // Row 4 is the chunk's first token. Each four rows are followed by a gap, so that a tile's loads hit every bank.
    SSD_DEVICE static constexpr int place(int row) { return row / 4 * FOUR_ROWS_BYTES + row % 4 * TILE * 4; }

    // Column j of a tile may be as low as -3.
    SSD_DEVICE float value(int buffer, int tile, int r, int j) const {
        const float2 pair =
            *reinterpret_cast<const float2 *>(read + buffer * INPUT_BYTES + place(tile * TILE + j + 4) - place(4));
        return r ? pair.y : pair.x;
    }

    template <int LATER_FETCHES> SSD_DEVICE static void await() {
        ptx::copy_wait<LATER_FETCHES>();
        __syncwarp();
    }

    SSD_DEVICE void copy_chunk(const Chunk & chunk, int buffer, int64_t bytes_from_x = 0) const {
        char * from = x_column.chunk_start(chunk) + bytes_from_x;
        const uint32_t to = ptx::shared_address(written) + buffer * INPUT_BYTES;
        const int n_token = chunk.n_token - lane_row();
        SSD_UNROLL
        for (int token = 0; token < CHUNK; token += 8) {
            ptx::copy_async(to + place(token), from, token < n_token);
            from = x_column.after(from, 8);
        }
    }

    const ScanProblem & p;
    const Work & work;
    const Column x_column;
    char * const written; // this lane's first place in buffer 0
    const char * const read;
};

// Streams x through N_BUFFER buffers, and in a mixer through the convolution. With one buffer, the warp must fetch
// something else once a chunk.
template <FusedForm FORM, bool MIXER, int N_BUFFER> class XStream : InputBuffers {
  public:
    SSD_DEVICE XStream(const Launch & launch, const Work & work, int column, char * memory)
        : InputBuffers(launch, work, column, memory + CONSTANT_BYTES), launch(launch),
          is_plain(MIXER || needs_plain_rows(FORM) || launch.plain_x), column(column),
          constants(*reinterpret_cast<ChannelConstants *>(memory)) {
        SSD_UNROLL
        for (int buffer = 0; buffer < N_BUFFER; ++buffer) {
            fetch(work.begin + buffer, buffer);
        }
        if constexpr (MIXER) {
            constants.load(p, work.head, column);
        }
    }

    SSD_DEVICE void take(Tile (&x)[CHUNK_TILES], int c) const {
        const int buffer = (c - work.begin) & (N_BUFFER - 1);
        await<1>();
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            const auto raw = [&](int r, int j) { return value(buffer, i, r, j); };
            x[i] = MIXER ? constants.convolve(raw) : make_tile(raw);
        }
        fetch(c + N_BUFFER, buffer);
    }

    SSD_DEVICE float skip_factor() const { return constants.skip_factor(); }

  private:
    SSD_DEVICE void fetch(int c, int buffer) const {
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
                    values.store(reinterpret_cast<float *>(written + buffer * INPUT_BYTES + place(token)));
                }
            }
            if constexpr (MIXER) {
                fetch_earlier_tokens(chunk, buffer);
            }
        }
        ptx::copy_commit();
    }

    // The lanes of the last three rows go on to the tokens before the chunk.
    SSD_DEVICE void fetch_earlier_tokens(const Chunk & chunk, int buffer) const {
        const int token = chunk.start + lane_row() - 8;
        const bool is_mine = lane_row() >= 8 - CONV_HISTORY;
        char * const to = written + buffer * INPUT_BYTES - place(8);
        if (is_mine && token >= 0) {
            ptx::copy_async(ptx::shared_address(to), x_column.after(x_column.chunk_start(chunk), -8));
        }
        if (__builtin_expect(chunk.start < CONV_HISTORY, false)) {
            await_history<FORM>(launch);
            __syncwarp();
            if (is_mine && token < 0) {
                history_values(p, work.seq.index, token, column + lane_column()).store(reinterpret_cast<float *>(to));
            }
        }
    }

    const Launch & launch;
    const bool is_plain;
    const int column; // of the warp's first channel in a row
    ChannelConstants & constants;
};

// Streams a mixer's z through one buffer.
template <bool MIXER> class ZStream : InputBuffers {
  public:
    SSD_DEVICE ZStream(const Launch & launch, const Work & work, int column, char * buffer)
        : InputBuffers(launch, work, column, buffer) {
        if constexpr (MIXER) {
            fetch(work.begin);
        }
    }

    // y = y silu(z)
    template <int LATER_FETCHES> SSD_DEVICE void gate(Tile (&y)[CHUNK_TILES], int c) const {
        await<LATER_FETCHES>();
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            y[i] = make_tile([&](int r, int j) { return y[i](r, j) * silu(value(0, i, r, j)); });
        }
        fetch(c + 1);
    }

  private:
    SSD_DEVICE void fetch(int c) const {
        __syncwarp();
        if (c < work.end) {
            copy_chunk(work.seq.chunk(c), 0, intptr_t(p.z.data) - intptr_t(p.x.data));
        }
        ptx::copy_commit();
    }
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

// All the streams of a warp that works alone.
template <FusedForm FORM, bool MIXER> class LaneStreams {
  public:
    static constexpr bool HAS_SNAPSHOTS = true;

    SSD_DEVICE LaneStreams(const Launch & launch, const Work & work, int column, char * memory)
        : seq(work.seq), xs(launch, work, column, memory),
          zs(launch, work, column, memory + CONSTANT_BYTES + INPUT_BYTES),
          ys(launch.problem.y, MIXER || needs_plain_rows(FORM) || launch.plain_y, seq, column) {}

    SSD_DEVICE void take(Tile (&x)[CHUNK_TILES], int c) const { xs.take(x, c); }

    SSD_DEVICE void store(Tile (&y)[CHUNK_TILES], const Tile (&x)[CHUNK_TILES], int c) const {
        if constexpr (MIXER) {
            SSD_UNROLL
            for (int i = 0; i < CHUNK_TILES; ++i) {
                y[i] = add_skip(y[i], xs.skip_factor(), x[i]);
            }
            zs.template gate<1>(y, c);
        }
        ys.store(y, seq.chunk(c));
    }

    SSD_DEVICE void start(const Launch &) const {}
    SSD_DEVICE void finish() const {}

  private:
    const Sequence & seq;
    const XStream<FORM, MIXER, MIXER ? 1 : 2> xs;
    const ZStream<MIXER> zs;
    const OutputStream ys;
};

} // namespace ssd::cuda::fused
