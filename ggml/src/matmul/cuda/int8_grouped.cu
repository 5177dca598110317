// raw[assignment] = epilogue(operands[assignment] weights[its expert]^T), for a prompt on the int8 engine.
//
// A block persists, and takes one item after another. It hands over BF16 in the order of the rows, and the next product
// rounds that to its operands in a launch of its own.
//
// An expert has few tokens, so unpacking takes as long as multiplying. Each warp therefore copies and unpacks its own
// 32 rows, a step at a time, and multiplies them by all of the tile's tokens. The warps share only the operands.

#include "arch/reductions.cuh"
#include "matmul/cuda/epilogue.cuh"
#include "matmul/cuda/int8_engine.cuh"

namespace ssd::matmul::grouped {
namespace {

using int8::PANEL, int8::SCALE_BYTES, int8::SUM_BYTES, int8::STRIPES;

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

// A warp's rows of a step in shared memory: first raw, and then unpacked in the same place. An unpacked row has its
// codes, their scales, and a span's minima.
template <class Format> class Rows {
    static constexpr int UNITS = StagedRow<Format>::UNITS, QUARTERS = STEP / QUARTER;
    static constexpr int SCALES = STEP, MINIMA = SCALES + QUARTERS * int(sizeof(float2)), PITCH = MINIMA + SUM_BYTES;
    static_assert(int8::WARP_ROWS == WARP && 16 * UNITS <= MINIMA && PITCH % 32 == 16);

    // The odd pitch spreads eight adjacent rows over the banks, and the gaps do so for every other row.
    SSD_ANYWHERE static constexpr int place(unsigned row) { return row * PITCH + row / 8 * 16; }

  public:
    static constexpr int BYTES = place(WARP);

    SSD_DEVICE Rows(char * shared, const char * expert, const Weights & w, int first_row)
        : shared(shared), raw(expert, w, first_row) {}

    SSD_DEVICE void copy(unsigned step) const {
        raw.template copy<WARP>(ptx::shared_address(shared), [](unsigned row) { return place(row); }, step);
    }

    // A lane takes a row.
    SSD_DEVICE void unpack(int n_column, unsigned step) const {
        char * const row = shared + place(lane());
        int8::Unpacked<Format> own[QUARTERS];
        SSD_UNROLL
        for (int q = 0; q < QUARTERS; ++q) {
            own[q] = {row, raw.offset_of(lane()), n_column, int(step), q};
        }
        SSD_UNROLL
        for (int i = 0; i < 2 * QUARTERS; ++i) {
            reinterpret_cast<uint4 *>(row)[i] = own[i / 2].codes[i % 2];
        }
        SSD_UNROLL
        for (int q = 0; q < QUARTERS; q += 2) {
            const float2 first = own[q].scales, second = own[q + 1].scales;
            reinterpret_cast<float4 *>(row + SCALES)[q / 2] = {first.x, first.y, second.x, second.y};
        }
        if constexpr (int8::HAS_MINIMA<Format>) {
            const auto pair = [&](int q) { return round_pair<GGML_SSD_F16>(own[q].minimum, own[q + 1].minimum); };
            reinterpret_cast<uint2 *>(row + MINIMA)[step % 2] = {pair(0), pair(2)};
        }
    }

    SSD_DEVICE void load(int8::Left (&lefts)[STRIPES], int panel) const {
        SSD_UNROLL
        for (int i = 0; i < 2 * STRIPES; ++i) {
            const char * const stripe = shared + place(i / 2 * TILE);
            ptx::load_matrices(lefts[i / 2].words[i % 2], ptx::shared_address(stripe) + place(row_in_product()) +
                                                              panel * PANEL + i % 2 * QUARTER + lane() / TILE * 16);
            lefts[i / 2].scales[i % 2] =
                reinterpret_cast<const Quad *>(stripe + place(2 * lane_row()) + i % 2 * PITCH + SCALES)[panel];
        }
    }

    SSD_DEVICE const char * own_minima() const {
        return shared + place(lane() / TILE * TILE + row_in_product()) + MINIMA;
    }

  private:
    // A stripe's even rows are a product's upper half, so that the two rows of a thread's sums are adjacent.
    SSD_DEVICE static int row_in_product() { return lane() % 8 * 2 + lane() / 8 % 2; }

    char * shared;
    int8::RawRows<Format, WARP> raw;
};

// A tile has up to TOKENS tokens, and a block a row for each thread.
template <class Format, int TOKENS> class Loop {
    static constexpr bool HAS_MINIMA = int8::HAS_MINIMA<Format>, IS_WIDE = TOKENS == TILE_TOKENS;

    // A narrow tile has three warps for each scheduler, which hide the fences' waits. A wide one loses 6% by them.
    using Engine = int8::Engine<Format, TOKENS, !IS_WIDE>;

  public:
    static constexpr int WARPS = IS_WIDE ? 8 : 12, THREADS = WARPS * WARP; // as registers allow

  private:
    // In registers at once. The next step's rows are copied as soon as the last is there.
    static constexpr int HELD_PANELS = IS_WIDE || int8::HAS_HALVES<Format> ? 1 : 2;

    // Shared memory has two stages of operands, each with two panels' codes, their scales, and a span's sums.
    static constexpr int CODE_BYTES = TOKENS * PANEL, SCALES = 2 * CODE_BYTES, SUMS = SCALES + 2 * TOKENS * SCALE_BYTES;
    static constexpr int STAGE_BYTES = SUMS + HAS_MINIMA * TOKENS * SUM_BYTES;
    static constexpr int ROWS = 2 * STAGE_BYTES, LINE_SCALES = ROWS + WARPS * Rows<Format>::BYTES;
    static constexpr int PASS_TOKENS = THREADS * 16 / STEP,
                         PASSES = TOKENS / PASS_TOKENS; // of the copying

  public:
    static constexpr int BYTES = LINE_SCALES + TOKENS * 4;
    static_assert(BYTES <= int8::MOST_SHARED_BYTES && 2 * TOKENS <= THREADS);
    static_assert(PASSES * PASS_TOKENS == TOKENS && 2 % HELD_PANELS == 0);

    SSD_DEVICE Loop(const Schedule & job) : job(job), shared(dynamic_shared()), role(warp()) {}

    SSD_DEVICE void take(const Item & item) const {
        const int first_row = item.first_group * GROUP_ROWS + role * WARP;
        typename Engine::Sums sums = {};
        if (item.n_step > 0) {
            multiply(sums, item, first_row);
            SSD_UNROLL
            for (int i = 0; i < TOKENS / 4; ++i) {
                const float scale = reinterpret_cast<float *>(shared + LINE_SCALES)[lane() % 4 * 2 + token_at(i)];
                SSD_UNROLL
                for (int r = 0; r < 2 * STRIPES; ++r) {
                    sum_at(sums[r / 2], i, r % 2) *= scale;
                }
            }
            __syncthreads();
        }
        SSD_UNROLL
        for (int stripe = 0; stripe < STRIPES; ++stripe) {
            const int row = first_row + stripe * TILE + 2 * lane_row();
            store(sums[stripe], job, item.tile, row, row);
        }
    }

  private:
    // What a thread copies: the offsets of its codes in the first step, and the line whose scales and sums it has.
    struct Sources {
        uint32_t codes[PASSES], line;
    };

    // Sixteen threads copy the codes of two tokens.
    SSD_DEVICE static int copied_token() { return threadIdx.x / 16 * 2 + threadIdx.x / 4 % 2; }
    SSD_DEVICE static int copied_panel() { return threadIdx.x / 8 % 2; }

    SSD_DEVICE Sources sources_of(const TokenTile & tile) const {
        const auto line_of = [&](int i) { return unsigned(job.assignment(tile, i)) / job.sharing; };
        Sources sources{{}, line_of(threadIdx.x % TOKENS)};
        SSD_UNROLL
        for (int i = 0; i < PASSES; ++i) {
            sources.codes[i] = operands_of(job).codes(copied_panel()) + threadIdx.x % 4 * 16 +
                               line_of(copied_token() + i * PASS_TOKENS) * PANEL;
        }
        return sources;
    }

    SSD_DEVICE void copy_operands(const Sources & sources, int n_token, unsigned step) const {
        const int8::Operands o = operands_of(job);
        const uint32_t to = ptx::shared_address(shared) + step % 2 * STAGE_BYTES;
        const uint32_t own = to + copied_panel() * CODE_BYTES + int8::code_place(copied_token(), threadIdx.x % 4);
        SSD_UNROLL
        for (int i = 0; i < PASSES; ++i) {
            if (copied_token() + i * PASS_TOKENS < n_token) {
                ptx::copy_async(own + i * PASS_TOKENS * PANEL,
                                ptx::advance(o.data, o.codes(2 * step) + sources.codes[i]));
            }
        }
        if (role >= ceil_div(2 * TOKENS, WARP)) {
            return;
        }
        if (const unsigned i = threadIdx.x; i < 2 * TOKENS && int(i % TOKENS) < n_token) {
            ptx::copy_few_async<SCALE_BYTES>(
                to + SCALES + i * SCALE_BYTES,
                ptx::advance(o.data, o.scales(2 * step + i / TOKENS) + sources.line * SCALE_BYTES));
            if (HAS_MINIMA && step % 2 && i < TOKENS) {
                ptx::copy_async(to + SUMS + i * SUM_BYTES,
                                ptx::advance(o.data, o.sums(2 * step) + sources.line * SUM_BYTES));
            }
        }
    }

    SSD_DEVICE void multiply(typename Engine::Sums & sums, const Item & item, int first_row) const {
        const Weights & w = job.weights;
        const int n_token = item.tile.count;
        const bool has_rows = first_row < w.n_row;
        const Rows<Format> rows(shared + ROWS + role * Rows<Format>::BYTES, job.weights_of(item), w, first_row);
        if (has_rows) {
            rows.copy(0);
        }
        const Sources sources = sources_of(item.tile);
        copy_operands(sources, n_token, 0);
        if (threadIdx.x < TOKENS) {
            ptx::copy_few_async<4>(ptx::shared_address(shared) + LINE_SCALES + 4 * threadIdx.x,
                                   job.at<float>(job.layout.line_scales) + sources.line);
        }

        // Some warps meet the others before they unpack and some after. So a scheduler has one that multiplies while
        // another waits for its rows.
        const bool is_late = role / 4 % 2;
#pragma unroll 1
        for (int step = 0; step < item.n_step; ++step) {
            const bool has_next = step + 1 < item.n_step;
            ptx::copy_commit();
            ptx::copy_wait<0>();
            __syncwarp();
            if (!is_late) {
                meet();
            }
            if (!is_late && has_next) {
                copy_operands(sources, n_token, step + 1);
            }
            if (has_rows) {
                rows.unpack(w.n_column, step);
            }
            __syncwarp();
            if (is_late) {
                meet();
            }
            if (is_late && has_next) {
                copy_operands(sources, n_token, step + 1);
            }
            if (!has_rows) {
                continue;
            }
            const char * const stage = shared + step % 2 * STAGE_BYTES;
#pragma unroll 1
            for (int first = 0; first < 2; first += HELD_PANELS) {
                int8::Left lefts[HELD_PANELS][STRIPES];
                SSD_UNROLL
                for (int i = 0; i < HELD_PANELS; ++i) {
                    rows.load(lefts[i], first + i);
                }
                if (first + HELD_PANELS == 2 && has_next) {
                    __syncwarp();
                    rows.copy(step + 1);
                }
                SSD_UNROLL
                for (int i = 0; i < HELD_PANELS; ++i) {
                    const int panel = first + i;
                    engine.multiply(sums, lefts[i],
                                    {stage + panel * CODE_BYTES, stage + SCALES + panel * TOKENS * SCALE_BYTES},
                                    n_token);
                }
            }
            if (HAS_MINIMA && step % 2) {
                Engine::subtract_minima(sums, rows.own_minima(), stage + SUMS, n_token);
            }
        }
    }

    // Warps come here from different code, which __syncthreads() does not allow.
    SSD_DEVICE static void meet() { ptx::named_wait(1, THREADS); }

    const Schedule & job;
    char * const shared;
    const int role;
    const Engine engine;
};

template <class Format, int TOKENS>
__global__ void __launch_bounds__(Loop<Format, TOKENS>::THREADS, 1)
    int8_grouped_kernel([[maybe_unused]] const __grid_constant__ Schedule job) {
    if constexpr (HAS_ASYNC_COPIES && TOKENS > 0) {
        const Loop<Format, TOKENS> loop(job);
        ptx::release_next_launch();
        ptx::await_previous_launch();
        job.for_each_item<Loop<Format, TOKENS>::THREADS>([&](const Item & item) { loop.take(item); });
    }
}

template <class Format, int TOKENS> void launch(const Schedule & job) {
    using Own = Loop<Format, TOKENS>;
    job.grid(job.n_block(Own::THREADS), Own::THREADS, Own::BYTES).run(int8_grouped_kernel<Format, TOKENS>, job);
}

} // namespace

void multiply_int8(const Schedule & job, bool is_prepared) {
    if (!is_prepared || job.activations.is_handed_over) {
        job.grid(job.activations.n_token * job.activations.n_slot, ENCODERS).run(encode_lines_kernel, job);
    }
    with_format<&WeightFormat::suits_int8>(job.weights.type, [&](auto format) {
        using Format = decltype(format);
        (job.layout.tile_tokens == TILE_TOKENS ? launch<Format, TILE_TOKENS> : launch<Format, NARROW_TOKENS>)(job);
    });
}

} // namespace ssd::matmul::grouped
