// Adds up the parts of a skinny product in a fixed order, and applies all that follows it. A warp has a band of one row
// of the result.

#include "arch/ptx/barrier.cuh"
#include "arch/tiles.cuh"
#include "ops/skinny/kernels.h"
#include "runtime/cuda/chained.h"
#include "runtime/scratch.h"

namespace ssd::cuda {
namespace {

using namespace skinny;

constexpr int WARPS = 4, BATCH = 4;      // parts that a warp asks for at once
constexpr int MOST_SHARED_BLOCKS = 1280; // about one wave
static_assert(BAND_ROWS == 4 * WARP);

struct Job {
    skinny::Product product;
    Routed routed;
    Plan plan;
    char * scratch;
};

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

enum Form { DENSE, SHARED, ROUTED }; // in the second, a block has one band

template <Form FORM> __global__ void __launch_bounds__(WARPS * WARP) finish_kernel(const __grid_constant__ Job job) {
    ptx::release_next_launch();
    const Plan & plan = job.plan;
    const skinny::Product & p = job.product;
    const Routed & r = job.routed;
    const int band = FORM == SHARED ? blockIdx.x : lesser(int(blockIdx.x * WARPS + threadIdx.x / WARP), plan.n_band);
    const int first = band * plan.n_step / plan.block_steps, last = ((band + 1) * plan.n_step - 1) / plan.block_steps;
    const int stride = plan.n_output * BAND_ROWS;
    const int64_t offset = int64_t(blockIdx.y) * p.n_row;
    const float * const parts = reinterpret_cast<float *>(job.scratch + plan.partial_sums) +
                                int64_t(plan.part_of(band, first)) * stride + 4 * lane();
    const Rows rows(band * BAND_ROWS + 4 * lane(), p.n_row);
    ptx::await_previous_launch();
    if (band == plan.n_band) {
        return;
    }

    const float * const token_scales = reinterpret_cast<float *>(job.scratch + plan.token_scales);
    Quad sum{};
    if constexpr (FORM == ROUTED) {
#pragma unroll 1
        for (int output = blockIdx.y * r.n_summed; output < (blockIdx.y + 1) * r.n_summed; ++output) {
            const int id = r.routing.ids[output];
            const float weight = r.router_weights ? r.router_weights[output] : 1;
            const float token_scale = token_scales[output / r.n_sharing];
            const Quad product = sum_of_parts(parts + output * BAND_ROWS, last + 1 - first, stride);
            if (unsigned(id) < unsigned(r.routing.n_expert)) {
                const float scale = r.scales ? r.scales[id] : 1;
                const Quad bias = rows.load(r.biases, id * r.bias_stride);
                SSD_UNROLL
                for (int j = 0; j < 4; ++j) {
                    sum.v[j] += weight * fmaf(product[j] * token_scale, scale, bias[j]);
                }
            }
        }
    } else {
        const Quad residual = rows.load(p.residual, offset), second_residual = rows.load(p.second_residual, offset);
        const float token_scale = token_scales[blockIdx.y], scale = p.scale ? *p.scale : 1;
        sum = (FORM == SHARED ? shared_sum_of_parts : sum_of_parts)(parts + blockIdx.y * BAND_ROWS, last + 1 - first,
                                                                    stride);
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            sum.v[j] = fmaf(fmaf(sum[j] * token_scale, scale, residual[j]), p.factor, second_residual[j]);
        }
    }
    if (FORM != SHARED || threadIdx.x < WARP) {
        rows.store(sum, p.out + offset);
    }
}

} // namespace

void finish_skinny(const skinny::Product & product, const Routed & routed, const Plan & plan, void * scratch,
                   int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const Form form =
        routed.routing.ids                                                                                  ? ROUTED
        : plan.n_step > (BATCH - 1) * plan.block_steps && plan.n_band * plan.n_output <= MOST_SHARED_BLOCKS ? SHARED
                                                                                                            : DENSE;
    const dim3 blocks(ceil_div(plan.n_band, form == SHARED ? 1 : WARPS), plan.n_output / routed.n_summed);
    chained(plan.link, blocks, WARPS * WARP, 0, stream)
        .run(form == ROUTED   ? finish_kernel<ROUTED>
             : form == SHARED ? finish_kernel<SHARED>
                              : finish_kernel<DENSE>,
             Job{product, routed, plan, align_scratch(scratch)});
}

} // namespace ssd::cuda
