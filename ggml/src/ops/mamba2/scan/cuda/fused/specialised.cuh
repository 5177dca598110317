// A mixer on wgmma is warp-specialised: two warps share 16 channels, each in a group of four. One warp alone would
// leave its scheduler idle most of the time, as each step of a chunk waits for the one before.
//
// The token warp does all that needs no state, and runs ahead. The state warp does the rest.

#pragma once

#include "ops/mamba2/scan/cuda/fused/channels.cuh"
#include "ops/mamba2/scan/cuda/fused/engines.cuh"
#include "ops/mamba2/scan/cuda/fused/state.cuh"

namespace ssd::cuda::fused {

// A ring of what one warp gives the other for each chunk. Each lane reads what the same lane wrote.
class Exchange {
  public:
    struct Contents {
        Quad y[2 * CHUNK_TILES][WARP]; // from the chunk's own tokens
        uint4 v[CHUNK_TILES][WARP];
        struct alignas(16) {
            float factor[2]; // of the state; before the first chunk, the state warp's bounds
            Scale scale[2];  // of the next state
        } rows[WARP];
    };
    static_assert(sizeof(Contents) == EXCHANGE_BYTES && EXCHANGE_SLOTS == 2);

    SSD_DEVICE Exchange(Control & control, char * memory)
        : control(control), ring(reinterpret_cast<Contents *>(memory + CONSTANT_BYTES + 3 * INPUT_BYTES)) {}

    SSD_DEVICE Contents & contents() const { return ring[count % 2]; }
    SSD_DEVICE void await_given() const { await(control.given); }
    SSD_DEVICE void await_taken() const { await(control.taken); }
    SSD_DEVICE void mark_given() { leave(control.given); }
    SSD_DEVICE void mark_taken() { leave(control.taken); }

    // The state warp starts as if it had taken a whole round.
    SSD_DEVICE void open(const float (&bound)[2]) {
        memcpy(contents().rows[lane()].factor, bound, sizeof bound);
        mark_taken();
        mark_taken();
        count = 0;
    }

  private:
    SSD_DEVICE void await(uint64_t * barriers) const {
        ptx::barrier_wait(ptx::shared_address(barriers + count % 2), count / 2 % 2);
    }
    SSD_DEVICE void leave(uint64_t * barriers) { ptx::barrier_arrive(ptx::shared_address(barriers + count++ % 2)); }

    Control & control;
    Contents * const ring;
    unsigned count = 0;
};

template <int D_STATE>
SSD_DEVICE void run_tokens(const Launch & launch, const Work & work, Pipeline<D_STATE, 1> pipeline, int warp) {
    char * const memory = pipeline.after_stages() + warp * channel_bytes(FusedForm::SPECIALISED, true);
    const XStream<FusedForm::SPECIALISED, true, 2> xs(launch, work, work.column(launch.problem, warp), memory);
    Exchange exchange(pipeline.control(), memory);
    WgmmaEngine<D_STATE> engine;

    StateBound bound;
    exchange.await_taken();
    SSD_UNROLL
    for (int r = 0; r < 2; ++r) {
        bound.set(r, exchange.contents().rows[lane()].factor[r]);
    }

    for (int c = work.begin; c < work.end; ++c) {
        Tile x[CHUNK_TILES], within[CHUNK_TILES];
        xs.take(x, c);
        pipeline.await_full();
        const auto & stage = pipeline.stage();

        // Shared memory is busy and slow to answer, so each load comes well before its use.
        const Factors to_u(stage.factors.u), to_v(stage.factors.v);
        const float decay = stage.factors.chunk_decay();
        Fragment<1> u[CHUNK_TILES], v[CHUNK_TILES];
        float unit[2], factor[2];
        round_u(u, unit, x, to_u);
        engine.mix(within, u, stage);
        bound.advance(v, factor, x, to_v, decay);
        const Factors to_y(stage.factors.y);
        const float D = xs.skip_factor();

        exchange.await_taken();
        Exchange::Contents & given = exchange.contents();
        given.rows[lane()] = {{factor[0], factor[1]}, {bound.scale[0], bound.scale[1]}};
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            given.v[i][lane()] = {v[i].word[0][0], v[i].word[0][1], v[i].word[0][2], v[i].word[0][3]};
        }
        engine.template wait<0>(within);
        SSD_UNROLL
        for (Tile & tile : within) {
            tile = scale_rows(tile, unit);
        }
        to_y.apply(within, within);
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            const Tile y = add_skip(within[i], D, x[i]);
            given.y[2 * i][lane()] = y.row(0);
            given.y[2 * i + 1][lane()] = y.row(1);
        }
        exchange.mark_given();
        pipeline.move_on();
    }
}

template <int D_STATE>
SSD_DEVICE void run_state(const Launch & launch, const Work & work, Pipeline<D_STATE, 1> pipeline, int warp) {
    const ScanProblem & p = launch.problem;
    char * const memory = pipeline.after_stages() + warp * channel_bytes(FusedForm::SPECIALISED, true);
    const ZStream<true> zs(launch, work, work.column(p, warp), memory + CONSTANT_BYTES + 2 * INPUT_BYTES);
    const OutputStream ys(p.y, true, work.seq, work.column(p, warp));
    Exchange exchange(pipeline.control(), memory);
    WgmmaEngine<D_STATE> engine;
    State<D_STATE, true> state(p, work, warp);
    exchange.open(state.bound);

    state.template for_each_chunk<true>(work.begin, [&](int c) {
        const auto & stage = pipeline.stage();
        const float unit[2] = {state.scale_of(0) * Y_UNIT, state.scale_of(1) * Y_UNIT};
        Tile carried[CHUNK_TILES], y[CHUNK_TILES];
        pipeline.await_fetched();
        engine.read(carried, state.tiles, stage);

        exchange.await_given();
        const Exchange::Contents & given = exchange.contents();
        const auto rows = given.rows[lane()];
        state.scale[0] = rows.scale[0];
        state.scale[1] = rows.scale[1];
        engine.scale(state.tiles, rows.factor);
        engine.template wait<0>(carried);
        Fragment<1> v[CHUNK_TILES];
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            const uint4 words = given.v[i][lane()];
            memcpy(&v[i], &words, sizeof words);
        }
        engine.add(state.tiles, v, stage);

        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            const Tile decayed = scale_columns(scale_rows(carried[i], unit), stage.factors.from_start + i * TILE);
            const Quad scales = Quad::at(stage.factors.y + i * TILE + lane_column());
            const Quad own[2] = {given.y[2 * i][lane()], given.y[2 * i + 1][lane()]};
            y[i] = make_tile([&](int r, int j) { return fmaf(decayed(r, j), scales[j], own[r][j]); });
        }
        exchange.mark_taken();
        engine.template wait<0>(state.tiles);
        pipeline.mark_empty();
        zs.template gate<0>(y, c);
        ys.store(y, work.seq.chunk(c));
    });
    state.store(0);
}

} // namespace ssd::cuda::fused
