// The scan for any shape. For each chunk of 128 tokens and each group, with channels as rows:
//
//     gram    = C B^T          cuBLAS
//     added   = v B            cuBLAS, after inputs_kernel
//     state                    states_kernel, from chunk to chunk
//     carried = state C^T      cuBLAS
//     y                        outputs_kernel

#include "ops/mamba2/scan/cuda/gemm/heads.cuh"
#include "ops/mamba2/scan/cuda/gemm/states.cuh"
#include "ops/mamba2/scan/cuda/paths.h"
#include "runtime/cuda/cublas.h"
#include "runtime/cuda/launching.h"

namespace ssd::cuda::gemm {
namespace {

template <int TERMS> void run_segment(const Launch & launch, const Cublas & cublas, cudaStream_t stream) {
    const ScanProblem & p = launch.problem;
    const Layout & layout = launch.layout;
    const int n_chunk = launch.segment.end - launch.segment.begin;
    const int n_batch = n_chunk * p.n_group;
    const int N = layout.d_state, channels = p.heads_per_group() * layout.head_dim;
    const __half * B = launch.at<__half>(layout.B);
    const __half * C = launch.at<__half>(layout.C);
    const __half * operand = launch.at<__half>(layout.operand);
    float * product = launch.at<float>(layout.product);

    // operand times `right`, whose low term lies `low` elements after its high one.
    const auto multiply_operand = [&](int n_column, int n_k, Matrices right, int low) {
        const Matrices high{operand, n_k, int64_t(channels) * n_k, false};
        cublas.multiply({n_batch, channels, n_column, n_k, high, right, product, 1, false});
        if (TERMS == 2) {
            cublas.multiply(
                {n_batch, channels, n_column, n_k, high.shifted(layout.term_size), right, product, 1, true});
            cublas.multiply({n_batch, channels, n_column, n_k, high, right.shifted(low), product, 1, true});
        }
    };
    const auto token_rows = [&](const __half * data, bool transposed) {
        return Matrices{data, 3 * N, int64_t(CHUNK) * 3 * N, transposed};
    };
    const Grid by_head{dim3(p.n_head, n_chunk), lesser(layout.head_dim / TILE, MAX_WARPS) * WARP, 0, stream};
    const Grid by_token{dim3(2 * CHUNK / MAX_WARPS, p.n_group, n_chunk), MAX_WARPS * WARP, 0, stream};
    const Grid by_channel{dim3(ceil_div(p.n_head * p.head_dim, MAX_WARPS), launch.segment.n_seq), MAX_WARPS * WARP, 0,
                          stream};

    by_token.run(operands_kernel, launch);
    by_head.run(inputs_kernel<TERMS>, launch);
    cublas.multiply({n_batch, CHUNK, CHUNK, 3 * N, token_rows(C, false), token_rows(B, true),
                     launch.at<float>(layout.gram), gram_factor(p.d_state), false});
    multiply_operand(N, CHUNK, token_rows(B, false), N);
    by_channel.run(states_kernel<TERMS>, launch);
    multiply_operand(CHUNK, N, token_rows(C, true), 2 * N);
    by_head.run(outputs_kernel<TERMS>, launch);
}

} // namespace

void scan(const ScanProblem & problem, const ScanPlan & plan, char * scratch, int ordinal, cudaStream_t stream) {
    const Chunking chunking(problem, CHUNK);
    const Layout layout(problem, plan.n_term, plan.segment_chunks);
    const Cublas cublas(ordinal, stream, scratch + layout.workspace, CUBLAS_WORKSPACE_BYTES);
    for (int begin = 0; begin < chunking.n_number(); begin += plan.segment_chunks) {
        const Launch launch{problem, chunking, chunking.segment(begin, plan.segment_chunks), layout, scratch};
        (plan.n_term == 1 ? run_segment<1> : run_segment<2>)(launch, cublas, stream);
    }
}

} // namespace ssd::cuda::gemm
