// Adds up the parts of a skinny product in a fixed order, and applies all that follows it. A warp has a row tile of one
// row of the result.

#include "arch/ptx/barrier.cuh"
#include "matmul/cuda/split_k/tokens.cuh"
#include "runtime/cuda/chained.h"

namespace ssd::matmul::split_k {
namespace {

constexpr int WARPS = 4, BATCH = 4;      // parts that a warp asks for at once
constexpr int MOST_SHARED_BLOCKS = 1280; // about one wave
static_assert(TILE_ROWS == 4 * WARP);

// A thread's four of `n_row` values, of which the last may not exist.
class Rows {
  public:
    SSD_DEVICE Rows(int first, int n_row) : first(first), n_row(n_row) {}

    SSD_DEVICE Quad load(const float * values, int64_t offset) const {
        Quad quad{};
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            quad.v[j] = values && first + j < n_row ? values[offset + first + j] : 0;
        }
        return quad;
    }

    SSD_DEVICE void store(const Quad & quad, float * to) const {
        if (first + 4 <= n_row && is_aligned(to, 16)) {
            return quad.store(to + first);
        }
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            if (first + j < n_row) {
                to[first + j] = quad[j];
            }
        }
    }

  private:
    int first, n_row;
};

SSD_DEVICE Quad sum_of_parts(const float * first, int n_part, int stride) {
    Quad sum{};
    int part = 0;
#pragma unroll 1
    do {
        Quad parts[BATCH];
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            parts[i] = part + i < n_part ? Quad::at(first + (part + i) * stride) : Quad{};
        }
        SSD_UNROLL
        for (int i = 0; i < 4 * BATCH; ++i) {
            sum.v[i % 4] += parts[i / 4][i % 4];
        }
    } while ((part += BATCH) < n_part);
    return sum;
}

// The same where a block's warps share the parts.
SSD_DEVICE Quad shared_sum_of_parts(const float * first, int n_part, int stride) {
    __shared__ Quad of_warps[WARPS][WARP];
    const int own = threadIdx.x / WARP;
    of_warps[own][lane()] = sum_of_parts(first + own * stride, (n_part - own + WARPS - 1) / WARPS, WARPS * stride);
    __syncthreads();
    Quad sum{};
    SSD_UNROLL
    for (int i = 0; i < 4 * WARPS; ++i) {
        sum.v[i % 4] += of_warps[i / 4][lane()][i % 4];
    }
    return sum;
}

enum Form { DENSE, SHARED, ROUTED }; // in the second, a block has one row tile

template <Form FORM>
__global__ void __launch_bounds__(WARPS * WARP) finish_kernel(const __grid_constant__ Job job, int n_summed) {
    ptx::release_next_launch();
    const Layout & l = job.layout;
    const Epilogue & e = job.epilogue;
    const int row_tile =
        FORM == SHARED ? blockIdx.x : lesser(int(blockIdx.x * WARPS + threadIdx.x / WARP), l.n_row_tile);
    const int first = row_tile * l.n_step / l.block_steps, last = ((row_tile + 1) * l.n_step - 1) / l.block_steps;
    const int stride = l.n_output * TILE_ROWS;
    const int64_t offset = int64_t(blockIdx.y) * job.weights.n_row;
    const float * const parts = reinterpret_cast<float *>(job.scratch + l.partials) +
                                int64_t(l.partial_of(row_tile, first)) * stride + 4 * lane();
    const Rows rows(row_tile * TILE_ROWS + 4 * lane(), job.weights.n_row);
    ptx::await_previous_launch();
    if (row_tile == l.n_row_tile) {
        return;
    }

    const float * const token_scales = reinterpret_cast<float *>(job.scratch + l.token_scales);
    Quad sum{};
    if constexpr (FORM == ROUTED) {
#pragma unroll 1
        for (int output = blockIdx.y * n_summed; output < (blockIdx.y + 1) * n_summed; ++output) {
            const int id = job.routing.ids[output];
            const float weight = e.is_summed ? job.routing.weights[output] : 1;
            const float token_scale = token_scales[output / job.sharing];
            const Quad product = sum_of_parts(parts + output * TILE_ROWS, last + 1 - first, stride);
            if (unsigned(id) < unsigned(job.routing.n_expert)) {
                const float scale = e.scales ? e.scales[id] : 1;
                const Quad bias = rows.load(e.biases, id * e.bias_stride);
                SSD_UNROLL
                for (int j = 0; j < 4; ++j) {
                    sum.v[j] += weight * fmaf(product[j] * token_scale, scale, bias[j]);
                }
            }
        }
    } else {
        const Quad residual = rows.load(e.residual, offset), second_residual = rows.load(e.second_residual, offset);
        const float token_scale = token_scales[blockIdx.y], scale = e.scales ? *e.scales : 1;
        sum = (FORM == SHARED ? shared_sum_of_parts : sum_of_parts)(parts + blockIdx.y * TILE_ROWS, last + 1 - first,
                                                                    stride);
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            sum.v[j] = fmaf(fmaf(sum[j] * token_scale, scale, residual[j]), e.factor, second_residual[j]);
        }
    }
    if (FORM != SHARED || threadIdx.x < WARP) {
        rows.store(sum, e.out + offset);
    }
}

} // namespace

void finish(const Job & job, void * stream) {
    const Layout & l = job.layout;
    const int n_summed = job.epilogue.is_summed ? job.routing.n_used : 1;
    const Form form = job.is_grouped() ? ROUTED
                      : l.n_step > (BATCH - 1) * l.block_steps && l.n_row_tile * l.n_output <= MOST_SHARED_BLOCKS
                          ? SHARED
                          : DENSE;
    const dim3 blocks(ceil_div(l.n_row_tile, form == SHARED ? 1 : WARPS), l.n_output / n_summed);
    chained(l.link, blocks, WARPS * WARP, 0, stream)
        .run(form == ROUTED   ? finish_kernel<ROUTED>
             : form == SHARED ? finish_kernel<SHARED>
                              : finish_kernel<DENSE>,
             job, n_summed);
}

} // namespace ssd::matmul::split_k
