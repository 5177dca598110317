// A compute warp that does all the work of its 16 channels, and never talks to another.
//
// In a relay two blocks share the channels. The first runs the early chunks. The second carries the state over them,
// which is quicker without y, and runs the rest.

#pragma once

#include "cuda/fused/engines.cuh"
#include "cuda/fused/state.cuh"
#include "cuda/ptx/cluster.cuh"

#include <type_traits>

namespace ssd::cuda::fused {

SSD_DEVICE bool is_second_leg() { return blockIdx.x % 2 == 1; }

template <FusedForm FORM, bool MIXER, class Streams, int D_STATE, int TERMS>
SSD_DEVICE void run_alone(const Launch & launch, const Work & work, Pipeline<D_STATE, TERMS> pipeline, int warp,
                          Streams streams) {
    constexpr bool RELAY = FORM == FusedForm::RELAY;
    using Engine =
        std::conditional_t<RELAY || FORM == FusedForm::WGMMA, WgmmaEngine<D_STATE>, MmaEngine<D_STATE, TERMS>>;
    Engine engine;
    State<D_STATE, MIXER> state(launch.problem, work, warp);
    streams.start(launch);

    const auto update = [&](const Tile(&x)[CHUNK_TILES], const Stage<D_STATE, TERMS> & stage) {
        if constexpr (TERMS > 1) {
            state.tighten_bound();
        }
        Fragment<TERMS> v[CHUNK_TILES];
        float factor[2];
        state.advance(v, factor, x, Factors(stage.factors.v), stage.factors.chunk_decay());
        engine.update(state.tiles, factor, v, stage);
    };

    for (int c = work.begin; RELAY && c < work.first_output; ++c) {
        Tile x[CHUNK_TILES];
        streams.take(x, c);
        pipeline.await_full();
        update(x, pipeline.stage());
        engine.template wait<0>(state.tiles);
        pipeline.mark_empty();
    }
    state.template for_each_chunk<Streams::HAS_SNAPSHOTS && !RELAY>(work.first_output, [&](int c) {
        Tile x[CHUNK_TILES], carried[CHUNK_TILES], within[CHUNK_TILES], y[CHUNK_TILES];
        streams.take(x, c);
        pipeline.await_full();
        const auto & stage = pipeline.stage();

        engine.read(carried, state.tiles, stage);
        const float carried_unit[2] = {state.scale_of(0) * Y_UNIT, state.scale_of(1) * Y_UNIT};
        Fragment<TERMS> u[CHUNK_TILES];
        float within_unit[2];
        round_u(u, within_unit, x, Factors(stage.factors.u));
        engine.template wait<0>(carried);
        engine.mix(within, u, stage);

        if constexpr (Engine::ASYNCHRONOUS) {
            update(x, stage);
        }
        engine.template wait<1>(within);
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            y[i] = stage.factors.output(i, carried[i], carried_unit, within[i], within_unit);
        }
        streams.store(y, x, c);
        if constexpr (!Engine::ASYNCHRONOUS) {
            update(x, stage);
        }
        engine.template wait<0>(state.tiles);
        pipeline.mark_empty();
    });
    if constexpr (RELAY) {
        ptx::cluster_sync(); // a later segment stores its last state over its first, which both legs must have read
    }
    if (!RELAY || is_second_leg()) {
        state.store(0);
    }
    streams.finish();
}

} // namespace ssd::cuda::fused
