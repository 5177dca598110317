// The product of quantized weights on Hopper. Weights are wgmma's left operand, which may come from registers, so they
// are dequantized there and never written anywhere.
//
// A block takes 256 rows and 128 tokens. One warpgroup fetches each step's activations and raw weights into a ring of
// stages. Two others take 128 rows each, as two products of 64: while one runs, they decode the other's operand. A
// thread has four adjacent rows, so that it writes its results 16 bytes at a time.

#include "cuda/launching.h"
#include "cuda/projection/formats.cuh"
#include "cuda/projection/schedule.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ssd::cuda::projection {
namespace {

constexpr int CONSUMERS = CONSUMER_WARPS * WARP, PRODUCERS = 4 * WARP;
constexpr int ACTIVATION_BYTES = TILE_TOKENS * STEP * 2;
constexpr int SHARED_BYTES = 227 * 1024, SWIZZLE_ALIGNMENT = 1024;

// A stage holds each of a row's pieces as the aligned 16-byte units that cover it.
template <class Format> struct Staging {
    SSD_ANYWHERE static constexpr int first_unit(int piece) {
        int units = 0;
        for (int i = 0; i < piece; ++i) {
            units += ceil_div(Format::piece(i, 0).bytes + 16 - Format::ALIGNMENT, 16);
        }
        return units;
    }

    static constexpr int ROW_UNITS = first_unit(Format::N_PIECE);

    // A gap after each thread's four rows spreads a warp's loads over the banks.
    SSD_ANYWHERE static constexpr int place(int row) { return (row * ROW_UNITS + row / 4) * 16; }

    static constexpr int BYTES = ACTIVATION_BYTES + round_up(place(TILE_ROWS), SWIZZLE_ALIGNMENT);
    static constexpr int N_STAGE = lesser((SHARED_BYTES - SWIZZLE_ALIGNMENT) / BYTES, 4);
    static constexpr int TOTAL_BYTES = N_STAGE * BYTES + SWIZZLE_ALIGNMENT;
};

template <class Format> class Ring {
    using S = Staging<Format>;

  public:
    SSD_DEVICE explicit Ring(char * shared) : shared(shared) {}

    SSD_DEVICE char * stage() const { return shared + index * S::BYTES; }
    SSD_DEVICE uint32_t full() const { return ptx::shared_address(shared) + S::N_STAGE * S::BYTES + index * 16; }
    SSD_DEVICE uint32_t empty() const { return full() + 8; }
    SSD_DEVICE void await_full() const { ptx::barrier_wait(full(), parity); }
    SSD_DEVICE void await_empty() const { ptx::barrier_wait(empty(), parity ^ 1); }

    SSD_DEVICE void advance() {
        if (++index == S::N_STAGE) {
            index = 0;
            parity ^= 1;
        }
    }

  private:
    char * shared;
    int index = 0, parity = 0;
};

template <class Format>
SSD_DEVICE void produce(const Slab & slab, const Schedule & schedule, Ring<Format> ring, int thread) {
    using S = Staging<Format>;
    constexpr int ROWS_AT_ONCE = PRODUCERS / S::ROW_UNITS;
    const Product & p = slab.product;
    const char * const end = p.weights + p.n_row * p.row_bytes;
    const int own_row = thread / S::ROW_UNITS, unit = thread % S::ROW_UNITS;
    int piece = 0, unit_of_piece = unit;
    SSD_UNROLL
    for (int i = 1; i < Format::N_PIECE; ++i) {
        if (unit >= S::first_unit(i)) {
            piece = i;
            unit_of_piece = unit - S::first_unit(i);
        }
    }

    schedule.for_each_run([&](const Run & run) {
        const char * const first =
            p.weights + (schedule.first_row(run.tile) + own_row) * p.row_bytes + unit_of_piece * 16;
        const char * const tiles = slab.at<char>(slab.plan.activations) +
                                   int64_t(schedule.token_tile(run.tile)) * schedule.n_step * ACTIVATION_BYTES;
        for (int step = run.begin; step < run.end; ++step, ring.advance()) {
            ring.await_empty();
            const uint32_t stage = ptx::shared_address(ring.stage());
            if (thread == 0) {
                ptx::copy_bulk(stage, tiles + int64_t(step) * ACTIVATION_BYTES, ACTIVATION_BYTES, ring.full());
            }
            const char * from = first + Format::piece(piece, step).offset;
#pragma unroll 4
            for (int row = own_row < ROWS_AT_ONCE ? own_row : TILE_ROWS; row < TILE_ROWS; row += ROWS_AT_ONCE) {
                const char * aligned = reinterpret_cast<const char *>(uintptr_t(from) & ~uintptr_t(15));
                ptx::copy_async_ahead(stage + ACTIVATION_BYTES + S::place(row) + unit * 16, aligned, aligned < end);
                from += ROWS_AT_ONCE * p.row_bytes;
            }
            ptx::arrive_after_copies(ring.full());
        }
    });
    ptx::copy_commit();
    ptx::copy_wait<0>();
}

using Sums = float[2][Handover::SUMS / 2];

template <class Format> class Consumer {
    using S = Staging<Format>;
    static constexpr int PRODUCTS = STEP / TILE;

  public:
    SSD_DEVICE Consumer(const Slab & slab, const Schedule & schedule, Ring<Format> ring, int warp)
        : slab(slab), schedule(schedule), ring(ring), warp(warp), own_row(warp * WARP + lane_row() * 4) {}

    SSD_DEVICE void run(const Run & run) {
        Sums sums = {};
        multiply(sums, run);
        if (run.begin > 0) {
            Handover(slab, blockIdx.x, warp).give(sums);
            return;
        }
        for (int block = blockIdx.x + 1;
             run.end < schedule.n_step && schedule.first_step(block) < (run.tile + 1) * schedule.n_step; ++block) {
            Handover(slab, block, warp).add_to(sums);
        }
        store(sums, run.tile);
    }

  private:
    // `address` has the low bits of the row's address in global memory, which place its pieces within their units.
    SSD_DEVICE Codes decode(int row, uint32_t address, int step) const {
        const char * pieces[Format::N_PIECE];
        SSD_UNROLL
        for (int i = 0; i < Format::N_PIECE; ++i) {
            const int within = Format::ALIGNMENT == 16 ? 0 : (address + Format::piece(i, step).offset) % 16;
            pieces[i] = ring.stage() + ACTIVATION_BYTES + S::place(own_row) +
                        (row * S::ROW_UNITS + S::first_unit(i)) * 16 + within;
        }
        Codes codes = Format::decode(pieces, step, lane() % 4);
        if (Format::N_PIECE == 1 && step * STEP + lane() % 4 * QUARTER >= slab.n_column) {
            codes.scale[0] = codes.scale[1] = half_of(0);
        }
        return codes;
    }

    SSD_DEVICE void multiply(Sums & sums, const Run & run) {
        const uint32_t row_bytes = uint32_t(slab.product.row_bytes);
        const uint32_t address = own_row * row_bytes; // a tile's first row is aligned
        uint32_t left[2][PRODUCTS][4];
        uint32_t previous_empty = 0;
        ptx::pin(sums[0]);
        ptx::pin(sums[1]);
        for (int step = run.begin; step < run.end; ++step, ring.advance()) {
            ring.await_full();
            const uint64_t right = ptx::wgmma_swizzled_descriptor(ptx::shared_address(ring.stage()));
            SSD_UNROLL
            for (int half = 0; half < 2; ++half) {
                if constexpr (Format::N_PIECE == 3) {
                    ptx::wgmma_wait<1>(); // decoding needs the registers of this half's last operand
                }
                const Codes codes[2] = {decode(2 * half, address + 2 * half * row_bytes, step),
                                        decode(2 * half + 1, address + (2 * half + 1) * row_bytes, step)};
                ptx::wgmma_wait<1>(); // for the last step's product of this half
                if (half == 1 && step > run.begin) {
                    ptx::barrier_arrive(previous_empty);
                }
                SSD_UNROLL
                for (int k = 0; k < PRODUCTS; ++k) {
                    SSD_UNROLL
                    for (int i = 0; i < 4; ++i) {
                        left[half][k][i] = codes[i % 2].pair(k, i / 2, i / 2 + 2);
                    }
                    ptx::pin(left[half][k]);
                }
                ptx::wgmma_fence();
                SSD_UNROLL
                for (int k = 0; k < PRODUCTS; ++k) {
                    ptx::wgmma(sums[half], left[half][k],
                               right + (k / 4 * ACTIVATION_BYTES / 2 + k % 4 * TILE * 2) / 16);
                }
                ptx::wgmma_commit();
            }
            previous_empty = ring.empty();
        }
        ptx::wgmma_wait<0>();
        ptx::pin(sums[0]);
        ptx::pin(sums[1]);
        ptx::barrier_arrive(previous_empty);
    }

    // Sum 4n + 2r + j of a half is its row r, and token 8n + 2q + j.
    SSD_DEVICE void store(Sums & sums, int tile) const {
        constexpr int N = TILE_TOKENS / 4;
        const Product & p = slab.product;
        const int row = schedule.first_row(tile) + own_row;
        const int first_token = schedule.token_tile(tile) * TILE_TOKENS + lane() % 4 * 2;
        const int n_token = row < p.n_row ? slab.n_token - first_token : 0;
        const int64_t first = first_token * slab.out_stride + row;
        const float * scales = slab.at<float>(slab.plan.token_scales) + first_token;
        const auto token = [](int i) { return i / 2 * 8 + i % 2; };
        const auto next = [&](char * line, int i) {
            return ptx::advance(line, int(slab.out_stride) * 4, token(i + 1) - token(i));
        };

        SSD_UNROLL
        for (int i = 0; i < N; i += 2) {
            const float2 scale = *reinterpret_cast<const float2 *>(scales + token(i));
            SSD_UNROLL
            for (int j = 0; j < 8; ++j) {
                sums[j / 4][2 * i + j % 4] *= j % 2 ? scale.y : scale.x;
            }
        }
        const auto sum = [&](int i, int r) -> float & { return sums[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2]; };
        if (p.residual) {
            char * line = reinterpret_cast<char *>(const_cast<float *>(p.residual) + first);
            SSD_UNROLL
            for (int i = 0; i < N; line = next(line, i++)) {
                float residual[4];
                ptx::load_quad(residual, line, token(i) < n_token);
                SSD_UNROLL
                for (int r = 0; r < 4; ++r) {
                    sum(i, r) += residual[r];
                }
            }
        }
        char * line = reinterpret_cast<char *>(p.out + first);
        SSD_UNROLL
        for (int i = 0; i < N; line = next(line, i++)) {
            ptx::store_quad(line, {sum(i, 0), sum(i, 1), sum(i, 2), sum(i, 3)}, token(i) < n_token);
        }
    }

    const Slab & slab;
    const Schedule & schedule;
    Ring<Format> ring;
    const int warp;
    const int own_row; // the first of this thread's, within the tile
};

template <class Format>
__global__ void __launch_bounds__(CONSUMERS + PRODUCERS, 1)
    wgmma_kernel([[maybe_unused]] const __grid_constant__ Slab slab,
                 [[maybe_unused]] const __grid_constant__ Schedule schedule) {
    if constexpr (ptx::HAS_WGMMA && sizeof(Format)) {
        extern __shared__ __align__(SWIZZLE_ALIGNMENT) char shared[];
        Ring<Format> ring(shared);
        if (threadIdx.x == 0) {
            Ring<Format> each = ring;
            for (int i = 0; i < Staging<Format>::N_STAGE; ++i, each.advance()) {
                ptx::barrier_init(each.full(), PRODUCERS);
                ptx::barrier_init(each.empty(), CONSUMERS);
            }
            ptx::publish_shared();
        }
        __syncthreads();
        ptx::release_next_launch();
        ptx::await_previous_launch();

        if (const int role = warp(); role >= CONSUMER_WARPS) {
            ptx::lower_registers<40>();
            produce(slab, schedule, ring, threadIdx.x - CONSUMERS);
        } else {
            ptx::raise_registers<232>();
            Consumer<Format> consumer(slab, schedule, ring, role);
            schedule.for_each_run([&](const Run & run) { consumer.run(run); });
        }
    }
}

} // namespace

void multiply_wgmma(const Slab & slab, cudaStream_t stream) {
    const int n_token_tile = ceil_div(slab.n_token, TILE_TOKENS), n_step = ceil_div(slab.n_column, STEP);
    const int n_tile = ceil_div(slab.product.n_row, TILE_ROWS) * n_token_tile;
    const Schedule schedule{divide(n_tile, n_step, slab.plan.n_processor), n_tile, n_token_tile, n_step};
    with_format(slab.product.type, [&](auto format) {
        using Format = decltype(format);
        const Grid config{dim3(schedule.division.n_block), CONSUMERS + PRODUCERS, Staging<Format>::TOTAL_BYTES, stream,
                          slab.overlap};
        config.run(wgmma_kernel<Format>, slab, schedule);
    });
}

} // namespace ssd::cuda::projection
