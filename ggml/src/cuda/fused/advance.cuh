// The fused path's main kernel. With channels as rows and tokens as columns, each chunk of 64 tokens is
//
//     y     = (state C^T) diag(decay from the start) + u masked^T      u = x diag(d)
//     state = decay state + v B                                        v = u diag(decay to the end)
//
// A block takes up to 80 channels of one head through a sequence. Each compute warp keeps the state of 16 channels in
// its accumulators, which are also the layout of a left operand, so the state never leaves registers and compute warps
// never talk to each other. x is read once and y written once. Three helper warps supply the right operands.
//
// In a relay two blocks share the channels. The first runs the early chunks. The second carries the state over them,
// which is quicker without y, and runs the rest. It has a kernel of its own, as the loops barely fit the instruction
// cache.

#pragma once

#include "cuda/fused/channels.cuh"
#include "cuda/fused/engines.cuh"
#include "cuda/fused/helper.cuh"
#include "cuda/fused/state.cuh"
#include "cuda/launching.h"
#include "cuda/ptx/cluster.cuh"

#include <type_traits>

namespace ssd::cuda::fused {

SSD_DEVICE bool is_second_leg() { return blockIdx.x % 2 == 1; }

template <class Engine, bool MIXER, bool RELAY, int D_STATE, int TERMS>
SSD_DEVICE void run_channels(const Launch & launch, const Work & work, Pipeline<D_STATE, TERMS> pipeline, int warp) {
    const ScanProblem & p = launch.problem;
    const Sequence & seq = work.seq;
    const int channel = work.first_channel + warp * TILE;
    const int column = work.head * p.head_dim + channel;
    const auto snapshot = [&](int k) { return p.snapshot(k, seq.index, work.head) + channel * D_STATE; };

    InputStream<MIXER> inputs(launch, work, column, pipeline.after_stages() + warp * 2 * Layout::input_bytes());
    const OutputStream outputs(p.y, MIXER || launch.plain_y, seq, column);
    const float * first = p.first_state(seq.index, work.head);
    State<Engine, MIXER> state(work.begin > 0 ? snapshot(0) : first ? first + channel * D_STATE : nullptr);
    Engine engine;

    int c = work.begin;
    for (; RELAY && c < work.first_output; ++c) {
        Tile x[CHUNK_TILES];
        inputs.take_x(x, c);
        pipeline.await_full();
        state.update(engine, x, pipeline.stage());
        engine.template wait<0>(state.tiles);
        pipeline.mark_empty();
    }
    for (; c < work.end; ++c) {
        const Chunk chunk = seq.chunk(c);
        Tile x[CHUNK_TILES], carried[CHUNK_TILES], within[CHUNK_TILES], y[CHUNK_TILES];
        inputs.take_x(x, c);
        pipeline.await_full();
        const auto & stage = pipeline.stage();

        engine.read(carried, state.tiles, stage);
        const float carried_unit[2] = {state.scale_of(0) * Y_UNIT, state.scale_of(1) * Y_UNIT};

        Tile u[CHUNK_TILES];
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            u[i] = scale_columns(x[i], stage.factors.u + i * TILE);
        }
        Scale u_scale[2];
        Fragment<TERMS> u_rounded[CHUNK_TILES];
        scale_and_round(u_rounded, u, u_scale, U_RANGE);
        const float within_unit[2] = {u_scale[0].value() * Y_UNIT, u_scale[1].value() * Y_UNIT};
        engine.template wait<0>(carried);
        engine.mix(within, u_rounded, stage);

        if constexpr (Engine::ASYNCHRONOUS) {
            state.update(engine, x, stage);
        }
        engine.template wait<1>(within);
        SSD_UNROLL
        for (int i = 0; i < CHUNK_TILES; ++i) {
            y[i] = stage.factors.output(i, carried[i], carried_unit, within[i], within_unit);
        }
        if constexpr (MIXER) {
            inputs.gate(y, x, c);
        }
        outputs.store(y, chunk);
        if constexpr (!Engine::ASYNCHRONOUS) {
            state.update(engine, x, stage);
        }
        engine.template wait<0>(state.tiles);
        pipeline.mark_empty();

        if (__builtin_expect(chunk.snapshot > 0, false)) {
            state.store(snapshot(chunk.snapshot));
        }
    }
    if constexpr (RELAY) {
        ptx::cluster_sync(); // a later segment stores its last state over its first, which both legs must have read
    }
    if (!RELAY || is_second_leg()) {
        state.store(snapshot(0)); // the last state, or the one that the next segment starts from
    }
}

template <int D_STATE, int TERMS, bool WGMMA, bool MIXER, bool RELAY = false>
__global__ void __launch_bounds__((MAX_COMPUTE_WARPS + HELPER_WARPS) * WARP, 1)
    advance_kernel([[maybe_unused]] const __grid_constant__ Launch launch) {
    static_assert(!RELAY || (WGMMA && !MIXER));
#if __CUDA_ARCH__ >= 800
    if constexpr (!WGMMA || ptx::HAS_WGMMA) {
        extern __shared__ __align__(128) char shared[];
        const FusedShape & shape = launch.shape;

        Work work;
        work.seq = launch.chunking.sequence(launch.segment.first_seq + blockIdx.y);
        work.begin = greater(launch.segment.begin - work.seq.first_chunk, 0);
        work.end = lesser(launch.segment.end - work.seq.first_chunk, work.seq.n_chunk);
        const unsigned block = blockIdx.x / (RELAY ? 2 : 1);
        work.head = block / shape.n_part;
        work.first_channel = block % shape.n_part * shape.n_warp * TILE;
        if (work.begin >= work.end) {
            return;
        }
        work.first_output = work.begin;
        if (RELAY) {
            (is_second_leg() ? work.first_output : work.end) = work.begin + first_leg(work.end - work.begin);
        }

        const Pipeline<D_STATE, TERMS> pipeline(shared, shape.n_stage);
        if (threadIdx.x == 0) {
            pipeline.init(shape.n_warp * WARP);
            ptx::publish_shared();
        }
        __syncthreads();

        const int role = warp();
        if (role >= shape.n_warp) {
            Helper<D_STATE, TERMS, RELAY> helper(launch, work, pipeline, role - shape.n_warp);
            role - shape.n_warp == DECAY_HELPER ? helper.template make_decays<MIXER>() : helper.make_masks();
            if constexpr (RELAY) {
                ptx::cluster_sync();
            }
        } else {
            using Engine = std::conditional_t<WGMMA, WgmmaEngine<D_STATE>, MmaEngine<D_STATE, TERMS>>;
            run_channels<Engine, MIXER, RELAY>(launch, work, pipeline, role);
        }
    }
#endif
}

template <int D_STATE> void advance(const Launch & launch, int n_term, cudaStream_t stream) {
    const FusedShape & shape = launch.shape;
    const Grid config{dim3(launch.problem.n_head * shape.n_part * shape.n_leg, launch.segment.n_seq),
                      (shape.n_warp + HELPER_WARPS) * WARP,
                      shape.shared_bytes,
                      stream,
                      shape.bulk_copy,
                      shape.n_leg};
    const auto run = [&](auto plain, auto mixer) { config.run(launch.problem.is_mixer() ? mixer : plain, launch); };
    if (n_term == 1 && !shape.wgmma) {
        run(advance_kernel<D_STATE, 1, false, false>, advance_kernel<D_STATE, 1, false, true>);
    } else if constexpr (has_strict(D_STATE)) {
        if (shape.n_leg > 1) {
            config.run(advance_kernel<D_STATE, 1, true, false, true>, launch);
        } else if (shape.wgmma) {
            run(advance_kernel<D_STATE, 1, true, false>, advance_kernel<D_STATE, 1, true, true>);
        } else {
            run(advance_kernel<D_STATE, 2, false, false>, advance_kernel<D_STATE, 2, false, true>);
        }
    }
}

} // namespace ssd::cuda::fused
