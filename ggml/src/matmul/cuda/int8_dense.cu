// out = epilogue(operands weights^T), for a prompt's quantized weights on the int8 engine.
//
// From one barrier to the next, a block multiplies one panel, unpacks the next into shared memory, and copies later
// ones. Four warps copy raw weights and four copy operands, as each thread's copies complete in order and the rings'
// depths differ.

#include "matmul/cuda/int8_engine.cuh"
#include "matmul/cuda/wide_tiles.cuh"

namespace ssd::matmul::gemm {
namespace {

using int8::PANEL, int8::PANELS, int8::SCALE_BYTES, int8::SUM_BYTES, int8::STRIPES, int8::WARP_ROWS;

constexpr int THREADS = CONSUMER_WARPS * WARP, COPIERS = THREADS / 2; // for each ring
constexpr int ROW_WARPS = BLOCK_ROWS / WARP_ROWS;

// An unpacked row has a panel's codes, and then their scales. The odd pitch spreads the banks. A stripe's even rows lie
// before its odd ones, so that the two rows of a thread's sums are adjacent.
constexpr int ROW_BYTES = PANEL + 16, UNPACKED_BYTES = BLOCK_ROWS * ROW_BYTES, MINIMA_BYTES = BLOCK_ROWS * SUM_BYTES;

template <class Format, int TOKENS> class Loop {
    static constexpr bool HAS_MINIMA = int8::HAS_MINIMA<Format>;
    static constexpr int UNITS = StagedRow<Format>::UNITS, WARP_TOKENS = TOKENS * ROW_WARPS / CONSUMER_WARPS;
    using RawRows = int8::RawRows<Format, BLOCK_ROWS>;

    // On an H200, fences gain 7% with Q6_K and 3% with Q5_0, and lose 2% with Q4_K.
    using Engine = int8::Engine<Format, WARP_TOKENS, !HAS_MINIMA>;

    // Shared memory has two stages of operands, and then these.
    static constexpr int CODE_BYTES = TOKENS * PANEL, STAGE_BYTES = CODE_BYTES + TOKENS * SCALE_BYTES;
    static constexpr int UNPACKED = 2 * STAGE_BYTES, MINIMA = UNPACKED + 2 * UNPACKED_BYTES;
    static constexpr int SUMS = MINIMA + HAS_MINIMA * 2 * MINIMA_BYTES, RAW = SUMS + HAS_MINIMA * TOKENS * SUM_BYTES;
    static constexpr int RAW_BYTES = row_place(BLOCK_ROWS, UNITS);
    static_assert(TOKENS % COPIERS == 0);

  public:
    static constexpr int SPARE = RAW + 2 * RAW_BYTES, BYTES = SPARE + 16; // the kernel may use the last
    static_assert(BYTES <= int8::MOST_SHARED_BYTES);

    SSD_DEVICE Loop(const Slab & slab)
        : slab(slab), operands(slab.at<char>(slab.layout.activations), slab.layout.slab_tokens, slab.weights.n_column),
          shared(dynamic_shared()), role(warp()) {}

    // For the panels from `begin`, which begins a span, up to `end`. The block must pass a barrier before it runs
    // again.
    SSD_DEVICE void run(typename Engine::Sums & sums, int first_row, int first_token, unsigned begin,
                        unsigned end) const {
        const bool has_operands = role >= COPIERS / WARP;
        const RawRows rows(slab.weights.data, slab.weights, first_row);
        const auto renew_weights = [&](unsigned step) {
            if (2 * step < end) {
                rows.template copy<COPIERS>(
                    ptx::shared_address(raw(step)), [](unsigned row) { return row_place(row, UNITS); }, step);
            }
            ptx::copy_commit();
        };
        if (has_operands) {
            copy_operands(first_token, begin);
        } else {
#pragma unroll 1
            for (int i = 0; i < 2; ++i) {
                renew_weights(begin / 2 + i);
            }
            ptx::copy_wait<1>();
        }
        __syncthreads();
        unpack(rows, begin);

        // With code of its own for each of a step's panels, ptxas spills sums.
#pragma unroll 1
        for (unsigned panel = begin; panel < end; ++panel) {
            if (has_operands || panel % 2) {
                ptx::copy_wait<0>();
            }
            __syncthreads();
            if (has_operands && panel + 1 < end) {
                copy_operands(first_token, panel + 1);
            }
            if (!has_operands && panel % 2) { // the step's last panel is unpacked
                renew_weights(panel / 2 + 2);
            }
            // With no branch between these two, ptxas interleaves them where there are no fences.
            multiply(sums, panel);
            unpack(rows, panel + 1);
            if (HAS_MINIMA && panel % PANELS == PANELS - 1) {
                Engine::subtract_minima(sums, minima(panel) + (own_row() + lane()) * SUM_BYTES,
                                        shared + SUMS + own_token() * SUM_BYTES, WARP_TOKENS);
            }
        }
    }

  private:
    SSD_DEVICE int own_row() const { return role % ROW_WARPS * WARP_ROWS; }
    SSD_DEVICE int own_token() const { return role / ROW_WARPS * WARP_TOKENS; }
    SSD_DEVICE char * raw(unsigned step) const { return shared + RAW + step % 2 * RAW_BYTES; }
    SSD_DEVICE char * unpacked(unsigned panel) const { return shared + UNPACKED + panel % 2 * UNPACKED_BYTES; }
    SSD_DEVICE char * minima(unsigned panel) const { return shared + MINIMA + panel / PANELS % 2 * MINIMA_BYTES; }

    // Copies the tile's lines of LINE_BYTES, 16 bytes for a thread at a time. `own` is the place of its first.
    template <int LINE_BYTES> SSD_DEVICE void copy_lines(uint32_t own, uint32_t offset, int first_token) const {
        const char * const from =
            ptx::advance(operands.data, offset + first_token * LINE_BYTES + threadIdx.x % COPIERS * 16);
        SSD_UNROLL
        for (int i = 0; i < TOKENS * LINE_BYTES; i += COPIERS * 16) {
            if (TOKENS * LINE_BYTES >= COPIERS * 16 || threadIdx.x % COPIERS * 16 < TOKENS * LINE_BYTES) {
                ptx::copy_async(ptx::shared_address(shared) + own + i, from + i);
            }
        }
    }

    SSD_DEVICE void copy_operands(int first_token, unsigned panel) const {
        const unsigned thread = threadIdx.x % COPIERS, stage = panel % 2 * STAGE_BYTES;
        copy_lines<PANEL>(stage + int8::code_place(thread / 4, thread % 4), operands.codes(panel), first_token);
        copy_lines<SCALE_BYTES>(stage + CODE_BYTES + thread * 16, operands.scales(panel), first_token);
        if (HAS_MINIMA && panel % PANELS == PANELS - 1) {
            copy_lines<SUM_BYTES>(SUMS + thread * 16, operands.sums(panel), first_token);
        }
        ptx::copy_commit();
    }

    // A warp unpacks a stripe, and its halves take the panel's. Past the last panel, this unpacks what a stage happens
    // to hold, which no one reads.
    SSD_DEVICE void unpack(const RawRows & rows, unsigned panel) const {
        const unsigned first = threadIdx.x / WARP * TILE, half = lane() / TILE, place = first + lane() % TILE;
        const unsigned row = first + lane() % 8 * 2 + lane() / 8 % 2;
        const int8::Unpacked<Format> own(raw(panel / 2) + row_place(row, UNITS), rows.offset_of(row),
                                         slab.weights.n_column, panel / 2, panel % 2 * 2 + half);
        char * const to = unpacked(panel) + place * ROW_BYTES;
        reinterpret_cast<uint4 *>(to)[2 * half] = own.codes[0];
        reinterpret_cast<uint4 *>(to)[2 * half + 1] = own.codes[1];
        reinterpret_cast<float2 *>(to + PANEL)[half] = own.scales;
        if constexpr (HAS_MINIMA) {
            reinterpret_cast<__half *>(minima(panel) + place * SUM_BYTES)[panel % PANELS * 2 + half] =
                __half(own.minimum);
        }
    }

    SSD_DEVICE void multiply(typename Engine::Sums & sums, unsigned panel) const {
        int8::Left lefts[STRIPES];
        SSD_UNROLL
        for (int i = 0; i < 2 * STRIPES; ++i) {
            const char * const stripe = unpacked(panel) + (own_row() + i / 2 * TILE) * ROW_BYTES;
            ptx::load_matrices(lefts[i / 2].words[i % 2], ptx::shared_address(stripe) + lane() % TILE * ROW_BYTES +
                                                              i % 2 * QUARTER + lane() / TILE * 16);
            lefts[i / 2].scales[i % 2] =
                *reinterpret_cast<const Quad *>(stripe + (i % 2 * 8 + lane_row()) * ROW_BYTES + PANEL);
        }
        const char * const stage = shared + panel % 2 * STAGE_BYTES;
        engine.template multiply<true>(sums, lefts,
                                       {stage + own_token() * PANEL, stage + CODE_BYTES + own_token() * SCALE_BYTES});
    }

    const Slab & slab;
    const int8::Operands operands;
    char * const shared;
    const int role;
    const Engine engine;
};

template <class Format, int TOKENS>
__global__ void __launch_bounds__(THREADS, 1)
    int8_dense_kernel([[maybe_unused]] const __grid_constant__ Slab slab, [[maybe_unused]] Blocks schedule) {
    if constexpr (HAS_ASYNC_COPIES && TOKENS > 0) {
        const Loop<Format, TOKENS> loop(slab);
        int & spare = *reinterpret_cast<int *>(dynamic_shared() + loop.SPARE);
        take_runs<TOKENS>(slab, schedule, spare, [&](auto & sums, const Run & run) {
            loop.run(sums, schedule.first_row(run.tile), schedule.first_token(run.tile), run.begin * PANELS,
                     lesser(run.end * PANELS, ceil_div(slab.weights.n_column, PANEL)));
        });
    }
}

template <class Format, int TOKENS> void launch(const Slab & slab, const Blocks & schedule) {
    slab.grid(schedule.tiling.n_cluster, THREADS, Loop<Format, TOKENS>::BYTES)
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
