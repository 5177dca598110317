// Sorts the assignments by expert, and cuts them into tiles. Each of a few blocks counts a run of them in one launch,
// and places that run in the next, whose further blocks convert the input.
//
// The order within an expert is whatever the atomics give. No result depends on it, as each assignment has a column of
// the products, and a row of each output, to itself.

#include "arch/ptx/barrier.cuh"
#include "arch/running_sum.cuh"
#include "matmul/cuda/operands.cuh"

namespace ssd::matmul::grouped {
namespace {

constexpr int THREADS = SORT_THREADS;
constexpr int PIECE = 8; // operands in 16 bytes

using Sort = Job<Layout>;

template <class Use> SSD_DEVICE void for_each_own(const Sort & sort, Use use) {
    const Routing & r = sort.routing;
    for (int a = blockIdx.x * THREADS + threadIdx.x; a < r.n_assignment(); a += sort.layout.n_sorter * THREADS) {
        use(a, lesser<unsigned>(r.ids[a / r.n_used * r.stride + a % r.n_used], r.n_expert));
    }
}

__global__ void __launch_bounds__(THREADS) count_kernel(const Sort sort) {
    __shared__ int counts[MAX_EXPERTS + 1];
    const int n_count = sort.routing.n_expert + 1;
    for (int e = threadIdx.x; e < n_count; e += THREADS) {
        counts[e] = 0;
    }
    __syncthreads();
    ptx::release_next_launch();
    ptx::await_previous_launch();
    for_each_own(sort, [&](int assignment, int e) {
        atomicAdd(counts + e, 1);
        if (sort.routing.weights) {
            sort.at<float>(sort.layout.router_weights)[assignment] = sort.routing.weights[assignment];
        }
    });
    __syncthreads();
    for (int e = threadIdx.x; e < n_count; e += THREADS) {
        sort.at<int>(sort.layout.counts)[blockIdx.x * n_count + e] = counts[e];
    }
}

// Adds the threads' values to `total`, and returns what that was before this thread's.
SSD_DEVICE int take_turn(int & total, int own) {
    static_assert(THREADS == WARP * WARP);
    __shared__ int of_warps[WARP];
    const int through = running_sum(own);
    if (lane() == WARP - 1) {
        of_warps[threadIdx.x / WARP] = through;
    }
    __syncthreads();
    const int of_warp = of_warps[lane()], through_warp = running_sum(of_warp);
    const int before = total + __shfl_sync(ALL_LANES, through_warp - of_warp, threadIdx.x / WARP) + through - own;
    total += __shfl_sync(ALL_LANES, through_warp, WARP - 1);
    __syncthreads();
    return before;
}

SSD_DEVICE void place(const Sort & sort) {
    __shared__ int places[MAX_EXPERTS + 1]; // this block's next, in the order
    const Layout & l = sort.layout;
    const int n_count = sort.routing.n_expert + 1;
    for (int first = 0, n_sorted = 0, n_tile = 0; first < n_count; first += THREADS) {
        const int e = first + threadIdx.x;
        int count = 0, before = 0;
#pragma unroll 8
        for (int block = 0; block < l.n_sorter; ++block) {
            before = block == blockIdx.x ? count : before;
            count += e < n_count ? sort.at<int>(l.counts)[block * n_count + e] : 0;
        }
        const int n_own = ceil_div(count, l.tile_tokens), size = round_up(ceil_div(count, greater(n_own, 1)), TILE);
        const int start = take_turn(n_sorted, count), first_tile = take_turn(n_tile, n_own);
        for (int i = blockIdx.x; i < n_own; i += l.n_sorter) {
            sort.at<TokenTile>(l.tiles)[first_tile + i] = {e, start + i * size, lesser(size, count - i * size)};
        }
        if (e < n_count) {
            places[e] = start + before;
        }
        if (e == n_count - 1 && blockIdx.x == 0) {
            *sort.at<int>(l.n_tile) = n_tile;
        }
    }
    __syncthreads();
    for_each_own(
        sort, [&](int assignment, int e) { sort.at<int>(sort.layout.order)[atomicAdd(places + e, 1)] = assignment; });
}

// A piece is the positions 16s + 8h to 16s + 8h + 7 of a step.
SSD_DEVICE void convert(const Activations & input, int index, uint4 * operands) {
    const int row_pieces = int(operand_pitch(input.n_column)) / PIECE;
    const int row = index / row_pieces, piece = index % row_pieces;
    if (row < input.n_token * input.n_slot) {
        const float * values = input.data + row / input.n_slot * input.stride + row % input.n_slot * input.slot_stride;
        uint32_t pairs[4];
        SSD_UNROLL
        for (int q = 0; q < 4; ++q) {
            const int column = piece / (STEP / PIECE) * STEP + q * (STEP / 4) + piece % (STEP / PIECE) * 2;
            const float2 pair = column < input.n_column ? *reinterpret_cast<const float2 *>(values + column) : float2{};
            pairs[q] = round_pair<GGML_SSD_BF16>(pair.x, pair.y);
        }
        operands[index] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}

__global__ void __launch_bounds__(THREADS) place_kernel(const Sort sort) {
    ptx::release_next_launch();
    ptx::await_previous_launch();
    if (blockIdx.x < sort.layout.n_sorter) {
        place(sort);
    } else {
        convert(sort.activations, (blockIdx.x - sort.layout.n_sorter) * THREADS + threadIdx.x,
                sort.at<uint4>(sort.layout.operands));
    }
}

} // namespace
} // namespace ssd::matmul::grouped

void ssd::matmul::sort(const Job<grouped::Layout> & job) {
    using namespace grouped;
    const Activations & a = job.activations;
    const bool converts = !a.is_handed_over && job.encoding == Encoding::BF16_STEPS;
    const int64_t n_piece = !converts ? 0 : a.n_token * a.n_slot * operand_pitch(a.n_column) / PIECE;
    job.grid(job.layout.n_sorter, THREADS).run(count_kernel, job);
    job.grid(job.layout.n_sorter + ceil_div(n_piece, THREADS), THREADS).run(place_kernel, job);
}
