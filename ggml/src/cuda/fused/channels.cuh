// A compute warp's 16 channels on their way from and to global memory. Its tiles have a row for each channel, and lane
// 4g + q has the adjacent channels 2g and 2g + 1.

#pragma once

#include "cuda/fused/pipeline.cuh"
#include "cuda/ptx/copy.cuh"

namespace ssd::cuda::fused {

// Streams a warp's inputs through two buffers of its own: x for each chunk, or in a mixer x and then z.
class InputStream {
  public:
    SSD_DEVICE InputStream(const ScanProblem & p, const Work & work, int column, char * buffers)
        : p(p), work(work), column(column), buffers(reinterpret_cast<float *>(buffers)) {}

    SSD_DEVICE void start() {
        fetch(p.x, work.begin, 0);
        if (p.is_mixer()) {
            fetch(p.z, work.begin, 1);
        } else {
            fetch(p.x, work.begin + 1, 1);
        }
    }

    SSD_DEVICE void take_x(Tile (&x)[CHUNK_TILES], int c) {
        if (p.is_mixer()) {
            convolve(x);
            fetch(p.x, c + 1, 0);
        } else {
            const int buffer = (c - work.begin) % 2;
            read(x, buffer);
            fetch(p.x, c + 2, buffer);
        }
    }

    // y = (y + D x) silu(z)
    SSD_DEVICE void gate(Tile (&y)[CHUNK_TILES], const Tile (&x)[CHUNK_TILES], float D, int c) {
        Tile z[CHUNK_TILES];
        read(z, 1);
        fetch(p.z, c + 1, 1);
        SSD_UNROLL for (int i = 0; i < CHUNK_TILES; ++i) {
            y[i] = make_tile([&](int r, int j) { return fmaf(D, x[i](r, j), y[i](r, j)) * silu(z[i](r, j)); });
        }
    }

  private:
    static constexpr int BUFFER_FLOATS = Layout::input_bytes() / 4;

    // Tokens run from -4. Within each four, the eight half-rows are swizzled so that a tile's loads hit every bank.
    SSD_DEVICE float * place(int buffer, int token, int channel) const {
        const unsigned four = unsigned(token + 4) / 4, half_row = unsigned(token + 4) % 4 * 2 + unsigned(channel) / 8;
        return buffers + buffer * BUFFER_FLOATS + four * 64 + (half_row ^ four % 4) * 8 + unsigned(channel) % 8;
    }

    // Commits one group of copies, even past the last chunk, so that the older of two groups is always the next to read.
    SSD_DEVICE void fetch(const ggml_ssd_rows & rows, int c, int buffer) const {
        __syncwarp();
        if (c < work.end) {
            const Chunk chunk = work.seq.chunk(c);
            const int64_t first = work.seq.offset(rows, chunk.start + lane_row()) + column + lane_column();
            const int64_t step = 8 * rows.stride_token;
            if (has_aligned_floats(rows)) {
                const float * from = static_cast<const float *>(rows.data) + first;
                SSD_UNROLL for (int i = 0; i < CHUNK / 8; ++i) {
                    const int token = lane_row() + 8 * i;
                    ptx::copy_async(ptx::shared_address(place(buffer, token, lane_column())), from + i * step, token < chunk.n_token);
                }
            } else {
#pragma unroll 4
                for (int i = 0; i < CHUNK / 8; ++i) {
                    const int token = lane_row() + 8 * i;
                    (token < chunk.n_token ? load_values(rows, first + i * step) : Quad{}).store(place(buffer, token, lane_column()));
                }
            }
            if (p.is_mixer() && buffer == 0) {
                fetch_earlier_tokens(chunk, first);
            }
        }
        ptx::copy_commit();
    }

    SSD_DEVICE void fetch_earlier_tokens(const Chunk & chunk, int64_t first) const {
        const int token = lane_row() - CONV_HISTORY;
        if (token >= 0) {
            return;
        }
        float * to = place(0, token, lane_column());
        if (chunk.start + token >= 0) {
            ptx::copy_async(ptx::shared_address(to), static_cast<const float *>(p.x.data) + first - CONV_HISTORY * p.x.stride_token);
            return;
        }
        ptx::await_previous_launch(); // it stages the history
        for (int j = 0; j < 4; ++j) {
            to[j] = p.conv.before_start(work.seq.index, chunk.start + token, column + lane_column() + j);
        }
    }

    SSD_DEVICE static void await_oldest() {
        ptx::copy_wait<1>();
        __syncwarp();
    }

    SSD_DEVICE float2 pair(int buffer, int tile, int j) const {
        return *reinterpret_cast<const float2 *>(place(buffer, lane_column() + j, 2 * lane_row()) + tile * TILE_SIZE);
    }

    SSD_DEVICE void read(Tile (&tiles)[CHUNK_TILES], int buffer) const {
        await_oldest();
        SSD_UNROLL for (int i = 0; i < CHUNK_TILES; ++i) {
            tiles[i] = make_tile([&](int r, int j) { return r ? pair(buffer, i, j).y : pair(buffer, i, j).x; });
        }
    }

    SSD_DEVICE void convolve(Tile (&tiles)[CHUNK_TILES]) const {
        const int channel = column + 2 * lane_row();
        const Quad weights[2] = {Quad::at(p.conv.weights + channel * CONV_WIDTH), Quad::at(p.conv.weights + (channel + 1) * CONV_WIDTH)};
        const float2 bias = *reinterpret_cast<const float2 *>(p.conv.bias + channel);
        await_oldest();
        SSD_UNROLL for (int i = 0; i < CHUNK_TILES; ++i) {
            tiles[i] = make_tile([&](int r, int j) {
                float sum = r ? bias.y : bias.x;
                SSD_UNROLL for (int tap = 0; tap < CONV_WIDTH; ++tap) {
                    const float2 raw = pair(0, i, j + tap - CONV_HISTORY);
                    sum = fmaf(weights[r][tap], r ? raw.y : raw.x, sum);
                }
                return silu(sum);
            });
        }
    }

    const ScanProblem & p;
    const Work & work;
    int column; // of the warp's first channel in a row
    float * buffers;
};

SSD_DEVICE void store_output(const ggml_ssd_rows & rows, const Sequence & seq, const Chunk & chunk, int column,
                             const Tile (&y)[CHUNK_TILES]) {
    const int64_t first = seq.offset(rows, chunk.start + lane_column()) + column + 2 * lane_row();
    const auto for_each_pair = [&](auto store) {
        SSD_UNROLL for (int i = 0; i < 4 * CHUNK_TILES; ++i) {
            if (const int token = i / 4 * TILE + i % 4; token + lane_column() < chunk.n_token) {
                store(first + token * rows.stride_token, y[i / 4](0, i % 4), y[i / 4](1, i % 4));
            }
        }
    };
    if (has_aligned_floats(rows)) {
        for_each_pair([&](int64_t offset, float a, float b) {
            *reinterpret_cast<float2 *>(static_cast<float *>(rows.data) + offset) = {a, b};
        });
    } else {
        for_each_pair([&](int64_t offset, float a, float b) {
            store_value(rows, offset, a);
            store_value(rows, offset + 1, b);
        });
    }
}

// `rows` points at the warp's first channel, or is NULL for zeros.
template <int N> SSD_DEVICE void load_state(Tile (&state)[N], const float * rows) {
    const int own = 2 * lane_row() * N * TILE + lane_column();
    if (!rows) {
        SSD_UNROLL for (int k = 0; k < N; ++k) { state[k] = {}; }
    } else if (is_aligned(rows, 16)) {
        SSD_UNROLL for (int i = 0; i < 2 * N; ++i) { state[i % N].set_row(i / N, Quad::at(rows + own + i * TILE)); }
    } else {
        SSD_UNROLL for (int k = 0; k < N; ++k) {
            state[k] = make_tile([&](int r, int j) { return rows[own + (r * N + k) * TILE + j]; });
        }
    }
}

template <int N> SSD_DEVICE void store_state(float * rows, const Tile (&state)[N], const float (&unit)[2]) {
    float * own = rows + 2 * lane_row() * N * TILE + lane_column();
    if (is_aligned(rows, 16)) {
        SSD_UNROLL for (int i = 0; i < 2 * N; ++i) { scale_rows(state[i % N], unit).row(i / N).store(own + i * TILE); }
    } else {
        SSD_UNROLL for (int i = 0; i < 8 * N; ++i) {
            const int r = i / 4 / N;
            own[i / 4 * TILE + i % 4] = state[i / 4 % N](r, i % 4) * unit[r];
        }
    }
}

} // namespace ssd::cuda::fused
