// The gemm path's two kernels whose rows are d_state long. In both a warp takes one row.

#pragma once

#include "arch/reductions.cuh"
#include "arch/rows.cuh"
#include "arch/scales.cuh"
#include "ops/mamba2/scan/cuda/gemm/launch.cuh"

namespace ssd::cuda::gemm {

// Scales and splits a token's B or C. Their terms are laid side by side so that one product of the two rows sums
// high x high, low x high and high x low.
__global__ void __launch_bounds__(MAX_WARPS * WARP) operands_kernel(const __grid_constant__ Launch launch) {
    const ScanProblem & p = launch.problem;
    const Layout & layout = launch.layout;
    Sequence seq;
    Chunk chunk;
    if (!launch.find(blockIdx.z, seq, chunk)) {
        return;
    }
    const int index = blockIdx.x * MAX_WARPS + warp();
    const bool is_C = index >= CHUNK;
    const int token = index % CHUNK, group = blockIdx.y;
    const ggml_ssd_rows & rows = is_C ? p.C : p.B;
    const int64_t offset = seq.offset(rows, chunk.start + token) + group * p.d_state;
    const auto value = [&](int n) {
        return token < chunk.n_token && n < p.d_state ? load_value(rows, offset + n) : 0.0f;
    };

    float most = 0;
#pragma unroll 4
    for (int n = lane(); n < p.d_state; n += WARP) {
        most = fmaxf(most, fabsf(value(n)));
    }
    const Scale scale(warp_max(most));
    const int64_t row = (int64_t(blockIdx.z) * p.n_group + group) * CHUNK + token;
    if (lane() == 0) {
        launch.at<float>(is_C ? layout.C_scales : layout.B_scales)[row] = scale.value();
    }
    const int N = layout.d_state;
    __half * out = launch.at<__half>(is_C ? layout.C : layout.B) + row * 3 * N;
    for (int n = lane(); n < N; n += WARP) {
        const float scaled = value(n) * (scale.inverse() * BC_RANGE);
        store_terms<2>(out + n, is_C ? 2 * N : N, scaled);
        store_terms<1>(out + n + (is_C ? N : 2 * N), 0, scaled);
    }
}

// Carries one channel's state through a sequence's chunks. For each it writes the state at the start as an operand,
// then adds the chunk's own state, which cuBLAS has made.
template <int TERMS>
__global__ void __launch_bounds__(MAX_WARPS * WARP) states_kernel(const __grid_constant__ Launch launch) {
    constexpr int PER_LANE = 4;
    const ScanProblem & p = launch.problem;
    const Layout & layout = launch.layout;
    const Sequence seq = launch.chunking.sequence(launch.segment.first_seq + blockIdx.y);
    const int begin = greater(launch.segment.begin - seq.first_chunk, 0);
    const int end = lesser(launch.segment.end - seq.first_chunk, seq.n_chunk);
    const int head = (blockIdx.x * MAX_WARPS + warp()) / p.head_dim;
    const int channel = (blockIdx.x * MAX_WARPS + warp()) % p.head_dim;
    if (begin >= end || head >= p.n_head) {
        return;
    }
    const int64_t own = int64_t(channel) * p.d_state;
    const float * first = begin > 0 ? p.snapshot(0, seq.index, head) : p.first_state(seq.index, head);
    const auto first_value = [&](int n) { return first && n < p.d_state ? first[own + n] : 0.0f; };

    float first_bound = 0;
#pragma unroll 4
    for (int n = lane(); n < p.d_state; n += WARP) {
        first_bound = fmaxf(first_bound, fabsf(first_value(n)));
    }
    first_bound = warp_max(first_bound);

    for (int strip = lane(); strip < layout.d_state; strip += PER_LANE * WARP) {
        float state[PER_LANE], bound = first_bound;
        SSD_UNROLL
        for (int i = 0; i < PER_LANE; ++i) {
            state[i] = first_value(strip + i * WARP);
        }
        const auto store = [&](int k) {
            SSD_UNROLL
            for (int i = 0; i < PER_LANE; ++i) {
                if (strip + i * WARP < p.d_state) {
                    p.snapshot(k, seq.index, head)[own + strip + i * WARP] = state[i];
                }
            }
        };

        for (int c = begin; c < end; ++c) {
            const int64_t head_index = int64_t(seq.first_chunk + c - launch.segment.begin) * p.n_head + head;
            const int64_t row = head_index * layout.head_dim + channel;
            const float decay = launch.at<float>(layout.decays)[head_index];
            const float input_bound = launch.at<float>(layout.input_bounds)[row];
            float input[PER_LANE];
            SSD_UNROLL
            for (int i = 0; i < PER_LANE; ++i) {
                const int n = strip + i * WARP;
                input[i] = n < layout.d_state ? launch.at<float>(layout.product)[row * layout.d_state + n] : 0;
            }
            const Scale scale(bound);
            if (strip == 0) {
                launch.at<float>(layout.state_scales)[row] = scale.value();
            }
            const float input_unit = Scale(input_bound).value() * (1 / (U_RANGE * BC_RANGE));
            SSD_UNROLL
            for (int i = 0; i < PER_LANE; ++i) {
                if (const int n = strip + i * WARP; n < layout.d_state) {
                    store_terms<TERMS>(launch.at<__half>(layout.operand) + row * layout.d_state + n, layout.term_size,
                                       state[i] * (scale.inverse() * STATE_RANGE));
                }
                state[i] = fmaf(state[i], decay, input[i] * input_unit);
            }
            bound = next_bound(bound, decay, input_bound);
            if (const int k = seq.chunk(c).snapshot; k > 0) {
                store(k);
            }
        }
        store(0); // the last state, or the one that the next segment starts from
    }
}

} // namespace ssd::cuda::gemm
