// The gated norm: out = y / sqrt(mean(y^2) + epsilon) * weights * silu(z), over each head. A block takes a token, and a
// warp four of its heads at a time. The recurrence cannot do it, as it spreads a head over several blocks.

#include "arch/activations.cuh"
#include "arch/ptx/barrier.cuh"
#include "arch/reductions.cuh"
#include "ops/delta_net/chunked/cuda/job.h"

namespace ssd::delta_net::chunked {
namespace {

using namespace cuda;

constexpr int WARPS = 4, BATCH = 4;

static_assert(HEAD_DIM == 4 * WARP, "a lane has four channels");

__global__ void __launch_bounds__(WARPS * WARP) norm_kernel(const __grid_constant__ Problem p) {
    ptx::await_previous_launch();
    // Last tokens first: the recurrence has just written them, so they are still in the L2 cache.
    const int seq = blockIdx.x % p.n_seq, token = p.n_token - 1 - blockIdx.x / p.n_seq, channel = 4 * lane();
    const GatedNorm & norm = p.norm;
    const Quad weights = Quad::at(norm.weights + channel);
    for (int first = warp() * BATCH; first < p.n_head; first += WARPS * BATCH) {
        Quad y[BATCH], z[BATCH];
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            const int head = lesser(first + i, p.n_head - 1);
            y[i] = Quad::at(p.out.at(seq, token, head) + channel);
            z[i] = Quad::at(norm.z.at(seq, token, head) + channel);
        }
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            const Quad x = normed(y[i], inverse_rms(warp_sum(add_squares(0, y[i])), HEAD_DIM, norm.epsilon), weights);
            const Quad gated =
                make_quad([&](int j) { return x[j] * (norm.is_sigmoid ? sigmoid(z[i][j]) : silu(z[i][j])); });
            if (first + i < p.n_head) {
                gated.store(norm.out.at(seq, token, first + i) + channel);
            }
        }
    }
}

} // namespace

void normalise(const Problem & p, const Plan & plan, cudaStream_t stream) {
    Grid{dim3(p.n_seq * p.n_token), WARPS * WARP, 0, stream, plan.dependent_launch}.run(norm_kernel, p);
}

} // namespace ssd::delta_net::chunked
