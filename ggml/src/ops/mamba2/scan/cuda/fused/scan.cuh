// The fused path: its main kernel, and its launches. With channels as rows and tokens as columns, each chunk of 64
// tokens is
//
//     y     = (state C^T) diag(decay from the start) + u masked^T      u = x diag(d)
//     state = decay state + v B                                        v = u diag(decay to the end)
//
// A block takes up to 80 channels of one head through a sequence. A compute warp keeps the state of 16 channels in its
// accumulators, which are also the layout of a left operand, so the state never leaves registers. x is read once and y
// written once. Three helper warps supply the right operands. The loops barely fit the instruction cache, so each form
// is a kernel of its own.

#pragma once

#include "arch/ptx/cluster.cuh"
#include "ops/mamba2/scan/cuda/fused/engines.cuh"
#include "ops/mamba2/scan/cuda/fused/gated_streams.cuh"
#include "ops/mamba2/scan/cuda/fused/helper.cuh"
#include "ops/mamba2/scan/cuda/fused/prepare.cuh"
#include "ops/mamba2/scan/cuda/fused/specialised.cuh"
#include "ops/mamba2/scan/cuda/fused/tma_streams.cuh"
#include "ops/mamba2/scan/cuda/paths.h"
#include "runtime/cuda/launching.h"

#include <type_traits>

namespace ssd::cuda::fused {

SSD_DEVICE bool is_second_leg() { return blockIdx.x % 2 == 1; }

// A compute warp that does all the work of its 16 channels, and never talks to another.
//
// In a relay two blocks share the channels. The first runs the early chunks. The second carries the state over them,
// which is quicker without y, and runs the rest.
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

SSD_ANYWHERE constexpr int block_threads(FusedForm form, int n_warp) {
    return ((form == FusedForm::SPECIALISED ? 2 * GROUP_WARPS : n_warp) + HELPER_WARPS) * WARP;
}

template <int D_STATE, int TERMS, FusedForm FORM, bool MIXER, bool GATED = false>
__global__ void __launch_bounds__(block_threads(FORM, MAX_COMPUTE_WARPS), 1)
    advance_kernel([[maybe_unused]] const __grid_constant__ Launch launch,
                   [[maybe_unused]] const __grid_constant__ Maps maps) {
#if __CUDA_ARCH__ >= 800
    if constexpr (FORM == FusedForm::LANES || ptx::HAS_WGMMA) {
        extern __shared__ __align__(TmaTiles::ALIGNMENT) char aligned_shared[];
        const FusedShape & shape = launch.shape;

        Work work;
        work.seq = launch.chunking.sequence(launch.segment.first_seq + blockIdx.y);
        work.begin = greater(launch.segment.begin - work.seq.first_chunk, 0);
        work.end = lesser(launch.segment.end - work.seq.first_chunk, work.seq.n_chunk);
        const unsigned block = blockIdx.x / legs(FORM);
        work.head = block / shape.n_part;
        work.first_channel = block % shape.n_part * shape.n_warp * TILE;
        if (work.begin >= work.end) {
            return;
        }
        work.first_output = work.begin;
        if constexpr (FORM == FusedForm::RELAY) {
            (is_second_leg() ? work.first_output : work.end) = work.begin + first_leg(work.end - work.begin);
        }

        const Pipeline<D_STATE, TERMS> pipeline(aligned_shared, shape.n_stage);
        if (threadIdx.x == 0) {
            pipeline.init(shape.n_warp * WARP);
            ptx::proxy_fence_shared();
        }
        __syncthreads();

        constexpr bool SPECIALISED = FORM == FusedForm::SPECIALISED;
        const int role = warp(), number = role - (SPECIALISED ? 2 * GROUP_WARPS : shape.n_warp);
        if (number >= 0) {
            Helper<D_STATE, TERMS, FORM> helper(launch, work, pipeline, number);
            number == DECAY_HELPER ? helper.template make_decays<MIXER, GATED>(
                                         GATED ? value_or_zero(launch.problem.gate.dt_bias, work.head) : 0)
                                   : helper.make_masks();
            if constexpr (FORM == FusedForm::RELAY) {
                ptx::cluster_sync();
            }
        } else if constexpr (SPECIALISED) {
            role < GROUP_WARPS ? run_state(launch, work, pipeline, role)
                               : run_tokens(launch, work, pipeline, role - GROUP_WARPS);
        } else {
            char * const memory = pipeline.after_stages() + role * channel_bytes(FORM, MIXER);
            const int column = work.column(launch.problem, role);
            if constexpr (GATED) {
                run_alone<FORM, MIXER>(launch, work, pipeline, role, GatedStreams(launch, work, column, memory));
            } else if constexpr (FORM == FusedForm::TMA) {
                run_alone<FORM, MIXER>(launch, work, pipeline, role,
                                       TmaStreams<MIXER>(launch, maps, work, column, memory));
            } else {
                run_alone<FORM, MIXER>(launch, work, pipeline, role,
                                       LaneStreams<FORM, MIXER>(launch, work, column, memory));
            }
        }
    }
#endif
}

template <int D_STATE> auto kernel_for(FusedForm form, int n_term, const ScanProblem & problem) {
    using F = FusedForm;
    const bool is_mixer = problem.is_mixer();
    if constexpr (D_STATE == GATED_D_STATE) {
        if (problem.is_gated) {
            return form == F::RELAY   ? advance_kernel<D_STATE, 1, F::RELAY, false, true>
                   : form == F::WGMMA ? advance_kernel<D_STATE, 1, F::WGMMA, false, true>
                                      : advance_kernel<D_STATE, 1, F::LANES, false, true>;
        }
    }
    if constexpr (has_strict(D_STATE)) {
        if (n_term == 2) {
            return is_mixer ? advance_kernel<D_STATE, 2, F::LANES, true> : advance_kernel<D_STATE, 2, F::LANES, false>;
        }
        if (form == F::SPECIALISED) {
            return advance_kernel<D_STATE, 1, F::SPECIALISED, true>;
        }
        if (form == F::WGMMA || form == F::RELAY) {
            return form == F::RELAY ? advance_kernel<D_STATE, 1, F::RELAY, false>
                                    : advance_kernel<D_STATE, 1, F::WGMMA, false>;
        }
    }
    if (form == F::TMA) {
        return is_mixer ? advance_kernel<D_STATE, 1, F::TMA, true> : advance_kernel<D_STATE, 1, F::TMA, false>;
    }
    return is_mixer ? advance_kernel<D_STATE, 1, F::LANES, true> : advance_kernel<D_STATE, 1, F::LANES, false>;
}

template <int D_STATE> void advance(const Launch & launch, const Maps & maps, int n_term, cudaStream_t stream) {
    const FusedShape & shape = launch.shape;
    const Grid config{dim3(launch.problem.n_head * shape.n_part * legs(shape.form), launch.segment.n_seq),
                      block_threads(shape.form, shape.n_warp),
                      shape.shared_bytes,
                      stream,
                      shape.bulk_copy,
                      legs(shape.form)};
    config.run(kernel_for<D_STATE>(shape.form, n_term, launch.problem), launch, maps);
}

template <int D_STATE>
void scan(const ScanProblem & problem, const ScanPlan & plan, char * scratch, cudaStream_t stream) {
    const Chunking chunking(problem, CHUNK);
    const Maps maps = plan.fused.form == FusedForm::TMA ? make_maps(problem) : Maps{};
    char * const flags = scratch + history_bytes(problem);
    for (int begin = 0; begin < chunking.n_number(); begin += plan.segment_chunks) {
        Launch launch{problem,
                      chunking,
                      chunking.segment(begin, plan.segment_chunks),
                      plan.fused,
                      flags + round_up(flag_bytes(problem, plan.segment_chunks), SCRATCH_ALIGNMENT),
                      is_plain(problem.x),
                      is_plain(problem.y),
                      begin == 0 ? history_items(problem) : 0,
                      reinterpret_cast<int *>(flags)};
        if (begin == 0) {
            prepare<D_STATE>(launch, plan.n_term, reinterpret_cast<float *>(scratch), stream);
        }
        launch.problem = with_staged_history(problem, scratch);
        if (begin > 0) {
            prepare<D_STATE>(launch, plan.n_term, nullptr, stream);
        }
        advance<D_STATE>(launch, maps, plan.n_term, stream);
    }
}

} // namespace ssd::cuda::fused
