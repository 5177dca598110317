// The epilogues that are launches of their own: after split-K, after cuBLAS, and the sum over a token's experts. All
// add in a fixed order.

#include "arch/ptx/barrier.cuh"
#include "arch/tiles.cuh"
#include "matmul/cuda/slab.h"

namespace ssd::matmul {
namespace {

using split_k::TILE_ROWS;

constexpr int WARPS = 4, BATCH = 4;      // partials that a warp asks for at once
constexpr int MOST_SHARED_BLOCKS = 1280; // about one wave
constexpr int WIDE_THREADS = 256;
static_assert(TILE_ROWS == 4 * WARP);

// A thread's four of `n_row` values, of which the last may not exist.
class Rows {
  public:
    SSD_DEVICE Rows(int first, int n_row) : first(first), n_row(n_row) {}

    SSD_DEVICE Quad load(const float * values, int64_t offset) const {
        return make_quad([&](int j) { return values && first + j < n_row ? values[offset + first + j] : 0; });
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

SSD_DEVICE Quad sum_of_partials(const float * first, int n_partial, int stride) {
    Quad sum{};
    int partial = 0;
#pragma unroll 1
    do {
        Quad partials[BATCH];
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            partials[i] = partial + i < n_partial ? Quad::at(first + (partial + i) * stride) : Quad{};
        }
        SSD_UNROLL
        for (int i = 0; i < 4 * BATCH; ++i) {
            sum.v[i % 4] += partials[i / 4][i % 4];
        }
    } while ((partial += BATCH) < n_partial);
    return sum;
}

// The same where a block's warps share the partials.
SSD_DEVICE Quad shared_sum_of_partials(const float * first, int n_partial, int stride) {
    __shared__ Quad of_warps[WARPS][WARP];
    const int own = threadIdx.x / WARP;
    of_warps[own][lane()] =
        sum_of_partials(first + own * stride, (n_partial - own + WARPS - 1) / WARPS, WARPS * stride);
    __syncthreads();
    Quad sum{};
    SSD_UNROLL
    for (int i = 0; i < 4 * WARPS; ++i) {
        sum.v[i % 4] += of_warps[i / 4][lane()][i % 4];
    }
    return sum;
}

enum Form { DENSE, SHARED, ROUTED }; // in the second, a block has one row tile

// How the blocks share a product's result.
struct Shape {
    SSD_ANYWHERE explicit Shape(const Job<split_k::Layout> & job) {
        const split_k::Layout & l = job.layout;
        const bool has_many = l.n_step > (BATCH - 1) * l.block_steps && l.n_row_tile * l.n_output <= MOST_SHARED_BLOCKS;
        form = job.is_grouped() ? ROUTED : has_many ? SHARED : DENSE;
        n_summed = job.epilogue.is_summed ? job.routing.n_used : 1;
        row_blocks = form == SHARED ? l.n_row_tile : ceil_div(l.n_row_tile, WARPS);
        n_row = job.epilogue.is_summed ? job.routing.n_token : l.n_output;
    }

    Form form;
    int n_summed, row_blocks, n_row;
};

struct RoutedTerm {
    Quad first_partial;
    int id;
    float weight, token_scale;
};

// out = epilogue(the sum of the partials). A warp has a row tile of one row of the result.
template <Form FORM> SSD_DEVICE void finish_block(const Job<split_k::Layout> & job, int n_summed, int block, int row) {
    const split_k::Layout & l = job.layout;
    const Epilogue & e = job.epilogue;
    const int row_tile = FORM == SHARED ? block : lesser(int(block * WARPS + threadIdx.x / WARP), l.n_row_tile);
    const int first = row_tile * l.n_step / l.block_steps, last = ((row_tile + 1) * l.n_step - 1) / l.block_steps;
    const int stride = l.n_output * TILE_ROWS;
    const int64_t offset = int64_t(row) * job.weights.n_row;
    const float * const partials =
        job.at<float>(l.partials) + int64_t(l.partial_of(row_tile, first)) * stride + 4 * lane();
    const Rows rows(row_tile * TILE_ROWS + 4 * lane(), job.weights.n_row);
    ptx::await_previous_launch();
    if (row_tile == l.n_row_tile) {
        return;
    }

    const float * const token_scales = job.at<float>(l.token_scales);
    const Quad residual = rows.load(e.residual, offset), second_residual = rows.load(e.second_residual, offset);
    Quad sum{};
    if constexpr (FORM == ROUTED) {
        const int end = (row + 1) * n_summed;
#pragma unroll 1
        for (int output = row * n_summed; output < end; output += BATCH) {
            RoutedTerm terms[BATCH]; // all ask for their memory at once
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                const int own = lesser(output + i, end - 1);
                terms[i] = {Quad::at(partials + own * TILE_ROWS), output + i < end ? job.routing.ids[own] : -1,
                            e.is_summed ? job.routing.weights[own] : 1, token_scales[own / job.sharing]};
            }
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                const RoutedTerm & t = terms[i];
                if (unsigned(t.id) < unsigned(job.routing.n_expert)) {
                    const Quad product =
                        first == last ? t.first_partial
                                      : sum_of_partials(partials + (output + i) * TILE_ROWS, last + 1 - first, stride);
                    const float scale = e.scales ? e.scales[t.id] : 1;
                    const Quad bias = rows.load(e.biases, t.id * e.bias_stride);
                    sum = make_quad(
                        [&](int j) { return sum[j] + t.weight * fmaf(product[j] * t.token_scale, scale, bias[j]); });
                }
            }
        }
        sum = make_quad([&](int j) { return sum[j] + residual[j]; });
    } else {
        const Quad bias = rows.load(e.biases, 0);
        const float token_scale = token_scales[row], scale = e.scales ? *e.scales : 1;
        sum = (FORM == SHARED ? shared_sum_of_partials : sum_of_partials)(partials + row * TILE_ROWS, last + 1 - first,
                                                                          stride);
        sum = make_quad([&](int j) { return fmaf(sum[j] * token_scale, scale, bias[j] + residual[j]); });
    }
    if (FORM != SHARED || threadIdx.x < WARP) {
        rows.store(make_quad([&](int j) { return fmaf(sum[j], e.factor, second_residual[j]); }), e.out + offset);
    }
}

template <Form FORM>
__global__ void __launch_bounds__(WARPS * WARP)
    finish_kernel(const __grid_constant__ Job<split_k::Layout> job, int n_summed) {
    ptx::release_next_launch();
    finish_block<FORM>(job, n_summed, blockIdx.x, blockIdx.y);
}

// None of them is summed.
__global__ void __launch_bounds__(WARPS * WARP)
    finish_parts_kernel(const __grid_constant__ Parts<split_k::Layout> parts) {
    ptx::release_next_launch();
    const int part = parts.part_of(blockIdx.x), number = blockIdx.x - parts.first_blocks[part];
    const Job<split_k::Layout> & job = parts.jobs[part];
    const Shape shape(job);
    const int block = number % shape.row_blocks, row = number / shape.row_blocks;
    shape.form == ROUTED   ? finish_block<ROUTED>(job, 1, block, row)
    : shape.form == SHARED ? finish_block<SHARED>(job, 1, block, row)
                           : finish_block<DENSE>(job, 1, block, row);
}

void finish_alone(const Job<split_k::Layout> & job) {
    const Shape shape(job);
    job.grid(dim3(shape.row_blocks, shape.n_row), WARPS * WARP)
        .run(shape.form == ROUTED   ? finish_kernel<ROUTED>
             : shape.form == SHARED ? finish_kernel<SHARED>
                                    : finish_kernel<DENSE>,
             job, shape.n_summed);
}

// out = raw times its token's scale, plus the biases and the residual. A block has a token.
template <bool HAS_BIASES> __global__ void __launch_bounds__(WIDE_THREADS) rescale_kernel(const gemm::Slab slab) {
    const Epilogue & e = slab.epilogue;
    const float scale = slab.at<float>(slab.layout.token_scales)[blockIdx.x];
    if (scale == 1 && !e.residual && !HAS_BIASES) {
        return;
    }
    const int n_row = slab.weights.n_row;
    const int64_t token = blockIdx.x * slab.out_stride;
    for (int first = threadIdx.x * 4; first < n_row; first += BATCH * WIDE_THREADS * 4) {
        Quad raw[BATCH], residual[BATCH];
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            const int row = first + i * WIDE_THREADS * 4;
            raw[i] = row < n_row ? Quad::at(e.raw + token + row) : Quad{};
            residual[i] = row < n_row && e.residual ? Quad::at(e.residual + token + row) : Quad{};
        }
        SSD_UNROLL
        for (int i = 0; i < BATCH; ++i) {
            if (const int row = first + i * WIDE_THREADS * 4; row < n_row) {
                const Quad sum = make_quad([&](int j) { return fmaf(raw[i][j], scale, residual[i][j]); });
                (HAS_BIASES ? make_quad([&](int j) { return sum[j] + e.biases[row + j]; }) : sum)
                    .store(e.out + token + row);
            }
        }
    }
}

template <bool BF16> SSD_DEVICE Quad load_quad(const void * rows, int64_t index) {
    if constexpr (BF16) {
        const uint2 pairs = static_cast<const uint2 *>(rows)[index];
        const float2 low = from_bf16(pairs.x), high = from_bf16(pairs.y);
        return {{low.x, low.y, high.x, high.y}};
    } else {
        return static_cast<const Quad *>(rows)[index];
    }
}

// The sum over a token's slots, in order, of each row times the router's weight, and the residuals. A thread takes four
// columns.
template <bool BF16, bool WEIGHS = true>
__global__ void __launch_bounds__(WIDE_THREADS)
    sum_kernel(const Epilogue e, const float * router_weights, int n_column, int n_used, int blocks_per_token) {
    constexpr int SLOTS = WEIGHS ? 8 : 12; // whose rows are loaded at once
    ptx::release_next_launch();
    ptx::await_previous_launch();
    const int64_t token = blockIdx.x / blocks_per_token;
    const int quad = blockIdx.x % blocks_per_token * blockDim.x + threadIdx.x, row_quads = n_column / 4;
    if (quad >= row_quads) {
        return;
    }
    const int64_t at = (token * row_quads + quad) * 4;
    const Quad second_residual = e.second_residual ? Quad::at(e.second_residual + at) : Quad{};
    Quad sum = e.residual ? Quad::at(e.residual + at) : Quad{};
    for (int first = 0; first < n_used; first += SLOTS) {
        Quad rows[SLOTS] = {};
        float weights[SLOTS] = {};
        SSD_UNROLL
        for (int i = 0; i < SLOTS; ++i) {
            if (const int64_t assignment = token * n_used + first + i; first + i < n_used) {
                rows[i] = load_quad<BF16>(e.raw, assignment * row_quads + quad);
                weights[i] = WEIGHS ? router_weights[assignment] : 1;
            }
        }
        SSD_UNROLL
        for (int i = 0; i < 4 * SLOTS; ++i) {
            sum.v[i % 4] = fmaf(rows[i / 4][i % 4], weights[i / 4], sum[i % 4]);
        }
    }
    make_quad([&](int j) { return fmaf(sum[j], e.factor, second_residual[j]); }).store(e.out + at);
}

} // namespace

void finish(const Jobs<split_k::Layout> & jobs) {
    const size_t n_unsummed = jobs.size() - jobs.back().epilogue.is_summed;
    for (size_t first = 0; first < n_unsummed; first += MOST_PARTS) {
        Parts<split_k::Layout> parts;
        for (size_t i = first; i < lesser(first + MOST_PARTS, n_unsummed); ++i) {
            const Shape shape(jobs[i]);
            parts.add(jobs[i], shape.row_blocks * shape.n_row);
        }
        parts.n_part == 1 ? finish_alone(jobs[first])
                          : jobs[first].grid(parts.n_block, WARPS * WARP).run(finish_parts_kernel, parts);
    }
    if (jobs.back().epilogue.is_summed) {
        finish_alone(jobs.back());
    }
}

void gemm::finish(const Slab & slab) {
    slab.serial_grid(slab.activations.n_token, WIDE_THREADS)
        .run(slab.epilogue.biases ? rescale_kernel<true> : rescale_kernel<false>, slab);
}

void add_up_experts(const Launch & launch, const float * router_weights) {
    const Epilogue & e = launch.epilogue;
    const int n_column = launch.weights.n_row, blocks_per_token = ceil_div(n_column / 4, WIDE_THREADS);
    launch.grid(launch.routing.n_token * blocks_per_token, round_up(ceil_div(n_column / 4, blocks_per_token), WARP))
        .run(!router_weights            ? sum_kernel<false, false>
             : e.output == Output::BF16 ? sum_kernel<true>
                                        : sum_kernel<false>,
             e, router_weights, n_column, launch.routing.n_used, blocks_per_token);
}

} // namespace ssd::matmul
