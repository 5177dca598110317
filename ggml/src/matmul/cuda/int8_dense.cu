// out = epilogue(operands weights^T), for a prompt's quantized weights on the int8 engine.

#include "matmul/cuda/int8_loop.cuh"
#include "matmul/cuda/wide_tiles.cuh"

namespace ssd::matmul::gemm {
namespace {

static_assert(int8::BLOCK_ROWS == BLOCK_ROWS && int8::CONSUMER_WARPS == CONSUMER_WARPS);

template <class Format, int TOKENS>
__global__ void __launch_bounds__(int8::Loop<Format, TOKENS>::THREADS, 1)
    int8_dense_kernel([[maybe_unused]] const __grid_constant__ Slab slab, [[maybe_unused]] Blocks schedule) {
    if constexpr (HAS_ASYNC_COPIES && TOKENS > 0) {
        using Loop = int8::Loop<Format, TOKENS>;
        const Loop loop;
        const Weights & w = slab.weights;
        int & spare = *reinterpret_cast<int *>(dynamic_shared() + Loop::SPARE);
        take_runs<TOKENS>(slab, schedule, spare, [&](auto & sums, const Run & run) {
            const int8::Work work{w,
                                  schedule.first_row(run.tile),
                                  unsigned(run.begin * int8::PANELS),
                                  unsigned(lesser(run.end * int8::PANELS, ceil_div(w.n_column, int8::PANEL))),
                                  {slab.at<char>(slab.layout.activations), slab.layout.slab_tokens, w.n_column},
                                  TOKENS / int8::TOKEN_WARPS};
            loop.run(sums, work, schedule.first_token(run.tile));
        });
    }
}

template <class Format, int TOKENS> void launch(const Slab & slab, const Blocks & schedule) {
    using Loop = int8::Loop<Format, TOKENS>;
    slab.grid(schedule.tiling.n_cluster, Loop::THREADS, Loop::BYTES)
        .run(int8_dense_kernel<Format, TOKENS>, slab, schedule);
}

} // namespace

void multiply_int8(const Slab & slab) {
    const Blocks schedule = Blocks::of(slab);
    with_format<&WeightFormat::suits_int8>(slab.weights.type, [&](auto format) {
        using Format = decltype(format);
        (schedule.tiling.tokens == WIDE_TOKENS ? launch<Format, WIDE_TOKENS> : launch<Format, TILE_TOKENS>)(slab,
                                                                                                            schedule);
    });
}

} // namespace ssd::matmul::gemm
