// The fused path's main kernel. With channels as rows and tokens as columns, each chunk of 64 tokens is
//
//     y     = (state C^T) diag(decay from the start) + u masked^T      u = x diag(d)
//     state = decay state + v B                                        v = u diag(decay to the end)
//
// A block takes up to 80 channels of one head through a sequence. A compute warp keeps the state of 16 channels in its
// accumulators, which are also the layout of a left operand, so the state never leaves registers. x is read once and y
// written once. Three helper warps supply the right operands. The loops barely fit the instruction cache, so each form
// is a kernel of its own.

#pragma once

#include "cuda/fused/alone.cuh"
#include "cuda/fused/boxes.cuh"
#include "cuda/fused/helper.cuh"
#include "cuda/fused/pairs.cuh"
#include "cuda/launching.h"

namespace ssd::cuda::fused {

SSD_ANYWHERE constexpr int block_threads(FusedForm form, int n_warp) {
    return ((form == FusedForm::PAIRS ? 2 * GROUP_WARPS : n_warp) + HELPER_WARPS) * WARP;
}

template <int D_STATE, int TERMS, FusedForm FORM, bool MIXER>
__global__ void __launch_bounds__(block_threads(FORM, MAX_COMPUTE_WARPS), 1)
    advance_kernel([[maybe_unused]] const __grid_constant__ Launch launch,
                   [[maybe_unused]] const __grid_constant__ Maps maps) {
#if __CUDA_ARCH__ >= 800
    if constexpr (FORM == FusedForm::LANES || ptx::HAS_WGMMA) {
        extern __shared__ __align__(Boxes::ALIGNMENT) char aligned_shared[];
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
            ptx::publish_shared();
        }
        __syncthreads();

        constexpr bool PAIRS = FORM == FusedForm::PAIRS;
        const int role = warp(), number = role - (PAIRS ? 2 * GROUP_WARPS : shape.n_warp);
        if (number >= 0) {
            Helper<D_STATE, TERMS, FORM> helper(launch, work, pipeline, number);
            number == DECAY_HELPER ? helper.template make_decays<MIXER>() : helper.make_masks();
            if constexpr (FORM == FusedForm::RELAY) {
                ptx::cluster_sync();
            }
        } else if constexpr (PAIRS) {
            role < GROUP_WARPS ? run_state(launch, work, pipeline, role)
                               : run_tokens(launch, work, pipeline, role - GROUP_WARPS);
        } else {
            char * const memory = pipeline.after_stages() + role * channel_bytes(FORM, MIXER);
            const int column = work.column(launch.problem, role);
            if constexpr (FORM == FusedForm::BOXES) {
                run_alone<FORM, MIXER>(launch, work, pipeline, role,
                                       BoxStreams<MIXER>(launch, maps, work, column, memory));
            } else {
                run_alone<FORM, MIXER>(launch, work, pipeline, role,
                                       LaneStreams<FORM, MIXER>(launch, work, column, memory));
            }
        }
    }
#endif
}

template <int D_STATE> auto kernel_for(FusedForm form, int n_term, bool is_mixer) {
    using F = FusedForm;
    if constexpr (has_strict(D_STATE)) {
        if (n_term == 2) {
            return is_mixer ? advance_kernel<D_STATE, 2, F::LANES, true> : advance_kernel<D_STATE, 2, F::LANES, false>;
        }
        if (form == F::PAIRS) {
            return advance_kernel<D_STATE, 1, F::PAIRS, true>;
        }
        if (form == F::WGMMA || form == F::RELAY) {
            return form == F::RELAY ? advance_kernel<D_STATE, 1, F::RELAY, false>
                                    : advance_kernel<D_STATE, 1, F::WGMMA, false>;
        }
    }
    if (form == F::BOXES) {
        return is_mixer ? advance_kernel<D_STATE, 1, F::BOXES, true> : advance_kernel<D_STATE, 1, F::BOXES, false>;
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
    config.run(kernel_for<D_STATE>(shape.form, n_term, launch.problem.is_mixer()), launch, maps);
}

} // namespace ssd::cuda::fused
