// The fused path's main kernel. With channels as rows and tokens as columns, each chunk of 64 tokens is
//
//     y     = (state C^T) diag(decay from the start) + u masked^T      u = x diag(d)
//     state = decay state + v B                                        v = u diag(decay to the end)
//
// A block takes up to 80 channels of one head through a sequence. Each compute warp keeps the state of 16 channels in
// its accumulators, which are also the layout of a left operand, so the state never leaves registers and compute warps
// never talk to each other. x is read once and y written once. Three helper warps supply the right operands.

#pragma once

#include "cuda/fused/channels.cuh"
#include "cuda/fused/engines.cuh"
#include "cuda/fused/helper.cuh"
#include "cuda/launching.h"
#include "cuda/scales.cuh"

namespace ssd::cuda::fused {

// The state of a warp's channels, in units of scale / STATE_RANGE.
template <class Engine> class State {
  public:
    Tile tiles[Engine::STATE_TILES];

    SSD_DEVICE explicit State(const float * rows) {
        load_state(tiles, rows);
        SSD_UNROLL for (int r = 0; r < 2; ++r) { scale[r] = Scale(bound[r] = max_magnitude(tiles, r)); }
        const float factor[2] = {scale[0].inverse() * STATE_RANGE, scale[1].inverse() * STATE_RANGE};
        SSD_UNROLL for (Tile & tile : tiles) { tile = scale_rows(tile, factor); }
    }

    SSD_DEVICE float scale_of(int r) const { return scale[r].value(); }

    SSD_DEVICE void store(float * rows) const {
        store_state(rows, tiles, {scale_of(0) * (1 / STATE_RANGE), scale_of(1) * (1 / STATE_RANGE)});
    }

    SSD_DEVICE void update(Engine & engine, const Tile (&x)[CHUNK_TILES], const typename Engine::Operands & stage) {
        Tile v[CHUNK_TILES];
        SSD_UNROLL for (int i = 0; i < CHUNK_TILES; ++i) { v[i] = scale_columns(x[i], stage.factors.v + i * TILE); }
        const float decay = stage.factors.chunk_decay();
        float factor[2];
        SSD_UNROLL for (int r = 0; r < 2; ++r) {
            if constexpr (sizeof(typename Engine::Left) > sizeof(Fragment<1>)) {
                // The running bound loosens over a long sequence, until the low term of v would be subnormal.
                bound[r] = max_magnitude(tiles, r) * (1 / STATE_RANGE) * scale_of(r);
            }
            bound[r] = next_bound(bound[r], decay, sum_of_magnitudes(v, r));
            const Scale next(bound[r]);
            factor[r] = decay * scale_of(r) * next.inverse();
            scale[r] = next;
        }
        typename Engine::Left rounded[CHUNK_TILES];
        round_rows(rounded, v, scale, V_RANGE);
        engine.update(tiles, factor, rounded, stage);
    }

  private:
    float bound[2]; // on the magnitudes in each of this lane's rows
    Scale scale[2];
};

template <class Engine, int D_STATE, int TERMS>
SSD_DEVICE void run_channels(const Launch & launch, const Work & work, Pipeline<D_STATE, TERMS> pipeline, int warp) {
    const ScanProblem & p = launch.problem;
    const Sequence & seq = work.seq;
    const int channel = work.first_channel + warp * TILE;
    const int column = work.head * p.head_dim + channel;
    const auto snapshot = [&](int k) { return p.snapshot(k, seq.index, work.head) + channel * D_STATE; };

    InputStream inputs(p, work, column, pipeline.after_stages() + warp * 2 * Layout::input_bytes());
    inputs.start();
    const float D = p.is_mixer() ? p.D[work.head] : 0;
    const float * first = p.first_state(seq.index, work.head);
    State<Engine> state(work.begin > 0 ? snapshot(0) : first ? first + channel * D_STATE : nullptr);
    Engine engine;

    for (int c = work.begin; c < work.end; ++c) {
        const Chunk chunk = seq.chunk(c);
        Tile x[CHUNK_TILES], carried[CHUNK_TILES], within[CHUNK_TILES], y[CHUNK_TILES];
        inputs.take_x(x, c);
        pipeline.await_full();
        const auto & stage = pipeline.stage();

        engine.read(carried, state.tiles, stage);
        const float carried_unit[2] = {state.scale_of(0) * Y_UNIT, state.scale_of(1) * Y_UNIT};

        Tile u[CHUNK_TILES];
        SSD_UNROLL for (int i = 0; i < CHUNK_TILES; ++i) { u[i] = scale_columns(x[i], stage.factors.u + i * TILE); }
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
        SSD_UNROLL for (int i = 0; i < CHUNK_TILES; ++i) {
            y[i] = stage.factors.output(i, carried[i], carried_unit, within[i], within_unit);
        }
        if (p.is_mixer()) {
            inputs.gate(y, x, D, c);
        }
        store_output(p.y, seq, chunk, column, y);
        if constexpr (!Engine::ASYNCHRONOUS) {
            state.update(engine, x, stage);
        }
        engine.template wait<0>(state.tiles);
        pipeline.mark_empty();

        // Snapshot 0 also carries the state to the next segment.
        for (int k = greater(chunk.snapshot, 0); chunk.snapshot > 0 || c + 1 == work.end; k = 0) {
            state.store(snapshot(k));
            if (k == 0 || c + 1 < work.end) {
                break;
            }
        }
    }
}

template <int D_STATE, int TERMS, bool WGMMA>
__global__ void __launch_bounds__((MAX_COMPUTE_WARPS + HELPER_WARPS) * WARP, 1)
    advance_kernel([[maybe_unused]] const __grid_constant__ Launch launch) {
#if __CUDA_ARCH__ >= 800
    if constexpr (!WGMMA || ptx::HAS_WGMMA) {
        extern __shared__ __align__(128) char shared[];
        const FusedShape & shape = launch.shape;

        Work work;
        work.seq = launch.chunking.sequence(launch.segment.first_seq + blockIdx.y);
        work.begin = greater(launch.segment.begin - work.seq.first_chunk, 0);
        work.end = lesser(launch.segment.end - work.seq.first_chunk, work.seq.n_chunk);
        work.head = blockIdx.x / shape.n_part;
        work.first_channel = blockIdx.x % shape.n_part * shape.n_warp * TILE;
        if (work.begin >= work.end) {
            return;
        }

        const Pipeline<D_STATE, TERMS> pipeline(shared, shape.n_stage);
        if (threadIdx.x == 0) {
            pipeline.init(shape.n_warp * WARP);
            ptx::publish_shared();
        }
        __syncthreads();

        const int role = warp();
        if (role >= shape.n_warp) {
            run_helper(launch, work, pipeline, role - shape.n_warp);
        } else if (!WGMMA || role >= WGMMA_WARPS) {
            run_channels<MmaEngine<D_STATE, TERMS>>(launch, work, pipeline, role);
        } else if constexpr (WGMMA) {
            run_channels<WgmmaEngine<D_STATE>>(launch, work, pipeline, role);
        }
    }
#endif
}

template <int D_STATE> void advance(const Launch & launch, int n_term, cudaStream_t stream) {
    const FusedShape & shape = launch.shape;
    const Grid config{dim3(launch.problem.n_head * shape.n_part, launch.segment.n_seq), (shape.n_warp + HELPER_WARPS) * WARP,
                      shape.shared_bytes, stream, shape.bulk_copy};
    if (n_term == 1 && !shape.wgmma) {
        config.run(advance_kernel<D_STATE, 1, false>, launch);
    } else if constexpr (has_strict(D_STATE)) {
        config.run(shape.wgmma ? advance_kernel<D_STATE, 1, true> : advance_kernel<D_STATE, 2, false>, launch);
    }
}

} // namespace ssd::cuda::fused
