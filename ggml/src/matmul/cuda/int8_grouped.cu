// raw[assignment] = epilogue(operands[assignment] weights[its expert]^T), for a prompt on the int8 engine.
//
// A block persists, and takes one item after another. It hands over BF16 in the order of the rows, and the next product
// rounds that to its operands in a launch of its own.

#include "arch/reductions.cuh"
#include "matmul/cuda/epilogue.cuh"
#include "matmul/cuda/int8_loop.cuh"

namespace ssd::matmul::grouped {
namespace {

template <class Format> using Loop = int8::Loop<Format, TILE_TOKENS, 16>;
static_assert(TILE_TOKENS == int8::COPIERS, "a thread copies one line's scale");

constexpr int ENCODERS = 4 * WARP;

SSD_DEVICE int8::Operands operands_of(const Schedule & job) {
    return {job.at<char>(job.layout.operands), job.activations.n_token * job.activations.n_slot, job.weights.n_column};
}

// A block takes a line, and reads it twice.
__global__ void __launch_bounds__(ENCODERS) encode_lines_kernel(const __grid_constant__ Schedule job) {
    ptx::release_next_launch();
    ptx::await_previous_launch();
    const Activations & a = job.activations;
    const int line = blockIdx.x, pitch = int(operand_pitch(a.n_column));
    const uint2 * const handed = reinterpret_cast<const uint2 *>(a.data) + int64_t(line) * pitch / 4;
    const float * const values = a.data + line / a.n_slot * a.stride + line % a.n_slot * a.slot_stride;
    const auto quad_at = [&](int column) {
        float2 low{}, high{};
        if (column < a.n_column && a.is_handed_over) {
            const uint2 words = handed[column / 4];
            low = from_bf16(words.x), high = from_bf16(words.y);
        } else if (column < a.n_column) {
            const float2 * const pairs = reinterpret_cast<const float2 *>(values + column);
            low = pairs[0], high = pairs[1];
        }
        return Quad{{low.x, low.y, high.x, high.y}};
    };

    float largest = 0;
#pragma unroll 4
    for (int column = 4 * threadIdx.x; column < pitch; column += 4 * ENCODERS) {
        const Quad quad[1] = {quad_at(column)};
        largest = fmaxf(largest, largest_magnitude(quad));
    }
    const float scale = int8::line_scale(over_block<warp_max>(largest)), factor = 1 / scale;
    if (threadIdx.x == 0) {
        job.at<float>(job.layout.line_scales)[line] = scale;
    }
#pragma unroll 2
    for (int column = 4 * threadIdx.x; column < pitch; column += 4 * ENCODERS) {
        operands_of(job).store(quad_at(column), factor, line, column);
    }
}

template <class Format> SSD_DEVICE void take_item(const Schedule & job, const Loop<Format> & loop, const Item & item) {
    int8::Work work{
        job.weights,      item.first_group * GROUP_ROWS,      0, unsigned(ceil_div(job.weights.n_column, int8::PANEL)),
        operands_of(job), round_up(item.tile.count, TILE) / 2};
    work.weights.data = job.weights_of(item);
    const int first = loop.first_token(work);

    typename Loop<Format>::Sums sums = {};
    if (item.n_step > 0) {
        const auto line_of = [&](int i) { return int(unsigned(job.assignment(item.tile, i)) / job.sharing); };
        float * const scales = reinterpret_cast<float *>(dynamic_shared() + Loop<Format>::SPARE);
        if (const int i = threadIdx.x % int8::COPIERS; loop.copies_operands()) { // it arrives with the first panel
            ptx::copy_few_async<4>(ptx::shared_address(scales + i), job.at<float>(job.layout.line_scales) + line_of(i));
        }
        loop.run(sums, work, line_of);
        SSD_UNROLL
        for (int i = 0; i < TILE_TOKENS / 8 && loop.is_consumer(); ++i) {
            const float scale = scales[first + lane() % 4 * 2 + token_at(i)];
            SSD_UNROLL
            for (int r = 0; r < 2 * int8::STRIPES; ++r) {
                sum_at(sums[r / 2], i, r % 2) *= scale;
            }
        }
        __syncthreads();
    }
    const TokenTile own{item.tile.expert, item.tile.first + first, lesser(work.warp_tokens, item.tile.count - first)};
    SSD_UNROLL
    for (int stripe = 0; stripe < int8::STRIPES && loop.is_consumer(); ++stripe) {
        const int row = work.first_row + loop.own_row(stripe);
        store(sums[stripe], job, own, row, row);
    }
}

template <class Format>
__global__ void __launch_bounds__(Loop<Format>::THREADS, 1)
    int8_grouped_kernel([[maybe_unused]] const __grid_constant__ Schedule job) {
    if constexpr (HAS_ASYNC_COPIES && sizeof(Format)) {
        const Loop<Format> loop;
        ptx::release_next_launch();
        ptx::await_previous_launch();
        job.for_each_item<int8::BLOCK_ROWS>([&](const Item & item) { take_item<Format>(job, loop, item); });
    }
}

} // namespace

void multiply_int8(const Schedule & job, bool is_prepared) {
    if (!is_prepared || job.activations.is_handed_over) {
        job.grid(job.activations.n_token * job.activations.n_slot, ENCODERS).run(encode_lines_kernel, job);
    }
    with_format<&WeightFormat::suits_int8>(job.weights.type, [&](auto format) {
        using Format = decltype(format);
        job.grid(job.n_block(int8::BLOCK_ROWS), Loop<Format>::THREADS, Loop<Format>::BYTES)
            .run(int8_grouped_kernel<Format>, job);
    });
}

} // namespace ssd::matmul::grouped
