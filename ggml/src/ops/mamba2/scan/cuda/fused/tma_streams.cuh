// A compute warp's streams where TMA moves each chunk of x, z and y as one tile. The warp then spends no time on
// addresses, and never waits for a store. Every chunk but the tensor's last is whole.
//
// A tile has a row of 64 bytes for each token, and TMA permutes a row's 16-byte pieces by half the row's number.

#pragma once

#include "arch/ptx/cluster.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/ptx/tma.cuh"
#include "ops/mamba2/scan/cuda/fused/convolution.cuh"
#include "ops/mamba2/scan/cuda/fused/readiness.cuh"

namespace ssd::cuda::fused {

template <bool MIXER> class TmaStreams {
  public:
    static constexpr bool HAS_SNAPSHOTS = false;

    SSD_DEVICE TmaStreams(const Launch & launch, const Maps & maps, const Work & work, int column, char * memory)
        : maps(maps), work(work), column(column), memory(memory), own(place(lane_column(), lane_row() * 8)) {
        if (lane() < SLOTS) {
            ptx::barrier_init(barrier(lane()), 1);
        }
        release_buffers();
        SSD_UNROLL
        for (int i = 0; i < SLOTS; ++i) {
            fetch(work.begin + i, i);
        }
        if constexpr (MIXER) {
            constants().load(launch.problem, work.head, column);
        }
    }

    // It waits for the history, so whatever else the warp needs at the start comes first.
    SSD_DEVICE void start(const Launch & launch) const {
        if (MIXER && work.begin == 0) {
            insert_history(launch);
        }
        __syncwarp();
    }

    SSD_DEVICE void take(Tile (&x)[CHUNK_TILES], int) const {
        ptx::barrier_wait(barrier(slot), parity);
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            const auto raw = [&](int r, int j) { return value(x_tile(slot), LEAD + i * TILE + j, r); };
            x[i] = MIXER ? constants().convolve(raw) : make_tile(raw);
        }
    }

    SSD_DEVICE void store(Tile (&y)[CHUNK_TILES], const Tile (&x)[CHUNK_TILES], int c) {
        SSD_UNROLL
        for (int i = 0; MIXER && i < CHUNK_TILES; ++i) {
            const Tile sum = add_skip(y[i], constants().skip_factor(), x[i]);
            y[i] = make_tile([&](int r, int j) { return sum(r, j) * silu(value(z_tile(slot), i * TILE + j, r)); });
        }
        ptx::await_stores_read();
        __syncwarp();
        SSD_UNROLL
        for (int i = 0; i < 4 * CHUNK_TILES; ++i) {
            pair(y_tile(), i / 4 * TILE + i % 4) = {y[i / 4](0, i % 4), y[i / 4](1, i % 4)};
        }
        release_buffers();
        if (ptx::elect_one()) {
            ptx::store_tile(&maps.y, corner(c * CHUNK), ptx::shared_address(y_tile()));
        }
        fetch(c + SLOTS, slot);
        if (++slot == SLOTS) {
            slot = 0;
            parity ^= 1;
        }
    }

    // The block's shared memory must outlast the stores.
    SSD_DEVICE void finish() const { ptx::await_stores_read(); }

  private:
    static constexpr TmaTiles TILES{MIXER};
    static constexpr int SLOTS = TILES.n_slot(), LEAD = TILES.lead();
    static constexpr int SLOT_BYTES = TILES.slot_bytes(), X_BYTES = TILES.x_bytes();
    static_assert(CONSTANT_BYTES + SLOTS * 8 <= TmaTiles::ALIGNMENT);

    SSD_DEVICE ChannelConstants & constants() const { return *reinterpret_cast<ChannelConstants *>(memory); }
    SSD_DEVICE uint32_t barrier(int i) const { return ptx::shared_address(memory + CONSTANT_BYTES + 8 * i); }
    SSD_DEVICE char * x_tile(int i) const { return memory + TmaTiles::ALIGNMENT + i * SLOT_BYTES; }
    SSD_DEVICE char * z_tile(int i) const { return x_tile(i) + X_BYTES; }
    SSD_DEVICE char * y_tile() const { return x_tile(SLOTS); }

    SSD_DEVICE static constexpr int twist(int row) { return row / 2 % 4 * 16; }
    SSD_DEVICE static constexpr int place(int row, int byte) { return row * TmaTiles::ROW_BYTES + (byte ^ twist(row)); }

    // This lane's two channels, `row` rows after its first. That one is a multiple of 4, so the twists combine.
    SSD_DEVICE float2 & pair(char * tile, int row) const {
        return *reinterpret_cast<float2 *>(tile + (own ^ twist(row)) + row * TmaTiles::ROW_BYTES);
    }
    SSD_DEVICE float value(char * tile, int row, int r) const {
        const float2 both = pair(tile, row);
        return r ? both.y : both.x;
    }

    // What the lanes have done to the buffers, reading too, comes before what TMA does next.
    SSD_DEVICE static void release_buffers() {
        ptx::proxy_fence_shared();
        __syncwarp();
    }

    SSD_DEVICE ptx::Corner corner(int token) const { return {column, token, work.seq.batch}; }

    SSD_DEVICE void fetch(int c, int to) const {
        if (c < work.end && ptx::elect_one()) {
            ptx::arrive_and_expect(barrier(to), LEAD * TmaTiles::ROW_BYTES + (MIXER ? 2 : 1) * TmaTiles::BYTES);
            ptx::load_tile(ptx::shared_address(x_tile(to)), &maps.x, corner(c * CHUNK - LEAD), barrier(to));
            if constexpr (MIXER) {
                ptx::load_tile(ptx::shared_address(z_tile(to)), &maps.z, corner(c * CHUNK), barrier(to));
            }
        }
    }

    // Over the zeros that TMA gives for the tokens before the first.
    SSD_DEVICE void insert_history(const Launch & launch) const {
        await_history<FusedForm::TMA>(launch);
        ptx::barrier_wait(barrier(0), 0);
        if (const int token = lane_row() - CONV_HISTORY; token < 0) {
            history_values(launch.problem, work.seq.index, token, column + lane_column())
                .store(reinterpret_cast<float *>(x_tile(0) + place(LEAD + token, lane_column() * 4)));
        }
    }

    const Maps & maps;
    const Work & work;
    const int column; // of the warp's first channel in a row
    char * const memory;
    const int own;
    int slot = 0, parity = 0;
};

} // namespace ssd::cuda::fused
