// Split-KV decode attention with its preparation, for a cache so short that latency is all of its time.
//
// A block takes 8 packed rows and a few tiles of keys. While the launches before it still run, it reads the mask, makes
// RoPE's angles, and brings the first tile's old keys and values to shared memory. Only the new tokens' q, k and v are
// left to wait for. It needs so little of an SM that it fits beside a block of the product that makes them.
//
//     warps 0 to 7     each prepare a row's query, and later make its softmax
//     the others       each prepare a token's k and v, which the block's keys then point to
//
// The keys are the left operand of both products, so that 8 rows fill the right one.

#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/decode/cuda/keys.cuh"
#include "runtime/cuda/chained.h"

namespace ssd::cuda::attention {
namespace {

constexpr int ROWS = RESIDENT_ROWS, TOKENS = MOST_INLINE_TOKENS;

// Each line is padded, so that ldmatrix meets no conflicts.
template <int DIM> struct Memory {
    static constexpr int KEYS = resident_keys(DIM);
    using Line = uint16_t[DIM + 8];

    Line lines[2][KEYS + TOKENS]; // of K and of V: the tile's, and then the new tokens'
    Line queries[ROWS];
    uint16_t weights[ROWS][KEYS + 8];
    float dots[ROWS][KEYS + 4];
    Rotation<DIM> rotations[TOKENS];
    uint16_t line_of[2][KEYS];
    uint16_t * new_rows[2][TOKENS];   // in the cache, or NULL
    float * states[ROWS];             // of each row's first part, or NULL
    float kept[ROWS];                 // what the tile leaves of the earlier weights
    uint32_t seen[KEYS / WARP][ROWS]; // a bit for each key
};

template <int DIM> class ResidentBlock {
    using OwnHead = Head<DIM>;
    static constexpr int KEYS = resident_keys(DIM), GROUPS = KEYS / TILE, STEPS = DIM / TILE, PARTS = OwnHead::PARTS;
    static constexpr int LANE_KEYS = KEYS / WARP;                // of a row's softmax
    static constexpr int WARP_STEPS = (STEPS + ROWS - 1) / ROWS; // of 16 channels, in the product with the values

  public:
    SSD_DEVICE explicit ResidentBlock(const Job & p)
        : p(p), all(p.preparation), work(p), memory(*reinterpret_cast<Memory<DIM> *>(dynamic_shared())), own(warp()),
          row(lesser(own, work.n_row - 1)),
          token(has_row() ? work.seq * p.n_query + work.query(p, row) : lesser(own - ROWS, n_token() - 1)),
          source(all.sources[!has_row()]) {}

    // Tile -1 is a *rehearsal*, which stores nothing and brings the instructions to the SM. While weights stream in,
    // each miss of them is slow.
    SSD_DEVICE void run() {
        set_up();
#pragma unroll 1
        for (int tile = -1;; ++tile) {
            __syncthreads();
            if (tile != 0) {
                fetch(work.begin + greater(tile, 0) * KEYS);
            }
            if (tile == 0) {
                ptx::await_previous_launch();
                ptx::release_next_launch();
            }
            if (tile <= 0) {
                prepare(tile == 0);
            }
            ptx::copy_wait<0>();
            __syncthreads();
            multiply_keys();
            __syncthreads();
            if (has_row()) {
                weigh();
            }
            __syncthreads();
            multiply_values();
            const bool is_last = tile >= 0 && work.begin + (tile + 1) * KEYS >= work.end;
            store(is_last);
            if (is_last) {
                return;
            }
        }
    }

  private:
    SSD_DEVICE bool has_row() const { return own < ROWS; }
    SSD_DEVICE int n_token() const { return p.n_seq * p.n_query; }
    SSD_DEVICE static uint32_t address_of(const uint16_t * line, int piece) {
        return ptx::shared_address(line + 8 * piece);
    }

    SSD_DEVICE void set_up() {
        Rotator<DIM> rotator;
        rotator.fetch_frequency(all.rope);
        norm_weights = OwnHead::weights_of(source);
        inputs[0] = source.at(token, has_row() ? work.head(p, row) : work.kv_head);
        inputs[1] = all.v().at(token, work.kv_head);
        if (const int which = threadIdx.x / TOKENS, each = threadIdx.x % TOKENS; which < 2) {
            const Store & cache = all.stores[which];
            memory.new_rows[which][each] =
                each < n_token() ? cache.head_at(cache.rows[each], work.kv_head, DIM) : nullptr;
        }
        if (has_row() && lane() == 0) {
            memory.states[own] = own == row ? work.state(p, row, PARTS, 0) : nullptr;
        }
        for (int key = work.begin + threadIdx.x; key < work.end; key += blockDim.x) {
            if (const Place place(p, work, key); place.exists(p)) {
                prefetch_head<DIM>(place.in(p.k, work));
                prefetch_head<DIM>(place.in(p.v, work));
            }
        }
        rotator.fill(memory.rotations, all.rope, 0, n_token(), n_token());
    }

    // Only starts the copies.
    SSD_DEVICE void fetch(int first_key) {
        if (has_row()) {
            read_mask(first_key);
        }
        __syncthreads();
        if (has_row()) {
            copy_keys(first_key);
        }
        ptx::copy_commit();
    }

    SSD_DEVICE void read_mask(int first_key) {
        const int head = work.head(p, row);
        const uint16_t * const mask = work.mask_row(p, work.query(p, row), head);
        const float slope = alibi_slope(p, head) * LOG2_E;
        uint16_t added[LANE_KEYS];
        bool exists[LANE_KEYS];
        SSD_UNROLL
        for (int i = 0; i < LANE_KEYS; ++i) {
            const int key = first_key + i * WARP + lane();
            added[i] = p.mask.data && key < work.end ? mask[key] : 0;
            exists[i] = Place(p, work, key).exists(p);
        }
        SSD_UNROLL
        for (int i = 0; i < LANE_KEYS; ++i) {
            const bool is_seen = exists[i] && added[i] != HIDDEN;
            biases[i] = is_seen ? widen(added[i], GGML_SSD_F16) * slope : -INFINITY;
            if (const unsigned votes = __ballot_sync(ALL_LANES, is_seen); lane() == 0) {
                memory.seen[i][own] = votes;
            }
        }
    }

    // The line of a key that no row sees gets zeros, as the cache may have NaN there.
    SSD_DEVICE void copy_keys(int first_key) const {
        constexpr int WARP_KEYS = KEYS / ROWS, PIECES = DIM / 8;
        const int key = own * WARP_KEYS + lane() % WARP_KEYS;
        const Place place(p, work, first_key + key);
        uint32_t seen = 0;
        SSD_UNROLL
        for (int each = 0; each < ROWS; ++each) {
            seen |= memory.seen[key / WARP][each];
        }
        const bool is_seen = seen >> key % WARP & 1;
#pragma unroll 1
        for (int which = 0; which < 2; ++which) {
            const char * const from = (is_seen ? place : Place(0)).in(which ? p.v : p.k, work);
            int line = key;
            SSD_UNROLL
            for (int each = 0; each < TOKENS; ++each) {
                line = is_seen && static_cast<void *>(memory.new_rows[which][each]) == from ? KEYS + each : line;
            }
            if (lane() < WARP_KEYS) {
                memory.line_of[which][key] = uint16_t(line);
            }
            const unsigned wanted = __ballot_sync(ALL_LANES, is_seen && line == key);
#pragma unroll 2
            for (int i = lane() / PIECES; i < WARP_KEYS; i += WARP / PIECES) {
                const auto head = reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, uintptr_t(from), i));
                ptx::copy_async(address_of(memory.lines[which][own * WARP_KEYS + i], lane() % PIECES),
                                head + lane() % PIECES * 16, wanted >> i & 1);
            }
        }
    }

    // One block of each KV head writes the cache, where no block of this launch reads it.
    SSD_DEVICE void prepare(bool is_real) {
        const auto load = [&](const float * from, bool wanted) {
            return OwnHead::of([&](int channel) {
                const float4 read = ptx::load_quad(from + channel, wanted);
                return Quad{{read.x, read.y, read.z, read.w}};
            });
        };
        OwnHead heads[] = {load(inputs[0], is_real), load(inputs[1], is_real && !has_row())};
        heads[0].prepare(all, source, norm_weights, memory.rotations[token]);
        const bool writes = lane() < OwnHead::LANES; // the halves of a warp have the same head of 64
        if (has_row()) {
            const float largest = lanes_max<OwnHead::LANES>(largest_magnitude(heads[0].parts));
            SSD_UNROLL
            for (int part = 0; part < PARTS; ++part) {
                const RoundedRow<GGML_SSD_F16> rounded(heads[0].parts[part], largest);
                if (writes) {
                    *reinterpret_cast<uint2 *>(memory.queries[own] + OwnHead::channel(part)) = rounded.words;
                }
                factor = rounded.unit * logit_scale(p);
            }
        } else if (writes && own - ROWS == token) {
            const bool stores = is_real && work.seq == 0 && work.split == 0 && work.first_row == 0;
            SSD_UNROLL
            for (int which = 0; which < 2; ++which) {
                heads[which].store(memory.lines[which][KEYS + token]);
                if (uint16_t * const to = memory.new_rows[which][token]; stores && to) {
                    heads[which].store(to);
                }
            }
        }
        top = -INFINITY;
        total = 0;
        SSD_UNROLL
        for (int i = 0; i < 4 * WARP_STEPS; ++i) {
            sums[i / 4][i % 4] = 0;
        }
    }

    // sum += left right, over DEPTH steps. left(words, step) loads one operand, and the other is 8 lines.
    template <int DEPTH, int LENGTH, class Left>
    SSD_DEVICE static void multiply(float (&sum)[4], Left left, const uint16_t (&right)[ROWS][LENGTH]) {
        float odd[4] = {};
        SSD_UNROLL
        for (int step = 0; step < DEPTH; step += 2) {
            uint32_t a[2][4], b[4];
            left(a[0], step);
            left(a[1], step + 1);
            ptx::load_matrices(b, address_of(right[lane() % 8], 2 * step + lane() / 8));
            ptx::mma(sum, a[0], b[0], b[1]);
            ptx::mma(odd, a[1], b[2], b[3]);
        }
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            sum[j] += odd[j];
        }
    }

    // Value j of a product is at this row, and at this key or channel of the 16.
    SSD_DEVICE static int row_of(int j) { return lane() % 4 * 2 + j % 2; }
    SSD_DEVICE static int place_of(int j) { return lane_row() + j / 2 * 8; }

    SSD_DEVICE void multiply_keys() const {
        SSD_UNROLL
        for (int first = 0; first < GROUPS; first += ROWS) {
            if (const int group = first + own; own < lesser(ROWS, GROUPS)) {
                const uint16_t * const line = memory.lines[0][memory.line_of[0][group * TILE + lane() % TILE]];
                const auto keys = [&](uint32_t (&words)[4], int step) {
                    ptx::load_matrices(words, address_of(line, 2 * step + lane() / TILE));
                };
                float dots[4] = {};
                multiply<STEPS>(dots, keys, memory.queries);
                SSD_UNROLL
                for (int j = 0; j < 4; ++j) {
                    memory.dots[row_of(j)][group * TILE + place_of(j)] = dots[j];
                }
            }
        }
    }

    SSD_DEVICE void weigh() {
        float logits[LANE_KEYS], higher = top;
        SSD_UNROLL
        for (int i = 0; i < LANE_KEYS; ++i) {
            logits[i] = memory.dots[own][i * WARP + lane()] * factor;
        }
        if (p.soft_cap != 0) {
            SSD_UNROLL
            for (int i = 0; i < LANE_KEYS; ++i) {
                logits[i] = capped(p, logits[i]);
            }
        }
        SSD_UNROLL
        for (int i = 0; i < LANE_KEYS; ++i) {
            logits[i] = biases[i] == -INFINITY ? -INFINITY : logits[i] + biases[i];
            higher = fmaxf(higher, logits[i]);
        }
        higher = warp_max(higher);
        const float origin = origin_of(higher), kept = ptx::exp2(top - origin);
        top = higher;
        total *= kept;
        SSD_UNROLL
        for (int i = 0; i < LANE_KEYS; ++i) {
            const float weight = ptx::exp2(logits[i] - origin);
            total += weight;
            memory.weights[own][i * WARP + lane()] = uint16_t(round_pair<GGML_SSD_F16>(weight * WEIGHT_RANGE, 0));
        }
        if (lane() == 0) {
            memory.kept[own] = kept;
        }
    }

    SSD_DEVICE bool has_channels() const { return own * WARP_STEPS < STEPS; }

    SSD_DEVICE void multiply_values() {
        SSD_UNROLL
        for (int i = 0; has_channels() && i < WARP_STEPS; ++i) {
            const auto values = [&](uint32_t (&words)[4], int group) {
                const int line = memory.line_of[1][group * TILE + lane() / TILE * 8 + lane() % 8];
                ptx::load_transposed_matrices(
                    words, address_of(memory.lines[1][line], 2 * (own * WARP_STEPS + i) + lane() / 8 % 2));
            };
            SSD_UNROLL
            for (int j = 0; j < 4; ++j) {
                sums[i][j] *= memory.kept[row_of(j)];
            }
            multiply<GROUPS>(sums[i], values, memory.weights);
        }
    }

    SSD_DEVICE void store(bool wanted) const {
        const int part_floats = p.plan.n_split * SOFTMAX_FLOATS, first = own * WARP_STEPS * TILE;
        const int start = first / ring::DIM * part_floats + first % ring::DIM;
        SSD_UNROLL
        for (int n = 0; n < 4 * WARP_STEPS; ++n) {
            const int i = n / 4, j = n % 4;
            float * const state = memory.states[row_of(j)];
            ptx::store_word(state + start + i * TILE + place_of(j), __float_as_uint(sums[i][j] / WEIGHT_RANGE),
                            wanted && has_channels() && state);
        }
        static_assert(SoftmaxState::TOTAL == SoftmaxState::TOP + 1);
        float * const state = memory.states[own % ROWS];
        ptx::store_pair(state + lane() * part_floats + SoftmaxState::TOP, top, warp_sum(total),
                        wanted && has_row() && state && lane() < PARTS);
    }

    const Job & p;
    const Preparation & all;
    const Work work;
    Memory<DIM> & memory;
    const int own, row, token; // a warp with none of its own repeats the last
    const Source & source;

    const float * inputs[2]; // its head of that source, and of v
    OwnHead norm_weights;
    float biases[LANE_KEYS];
    float factor = 0; // from a dot to a logit, or to the cap's argument
    float top, total; // the last is over this lane's keys
    float sums[WARP_STEPS][4];
};

template <int DIM>
__global__ void __launch_bounds__((ROWS + TOKENS) * WARP, 2)
    resident_kernel([[maybe_unused]] const __grid_constant__ Job p) {
    if constexpr (HAS_MMA<GGML_SSD_BF16> && DIM > 0) {
        if (int(blockIdx.x) >= p.plan.n_unit * p.plan.n_split) {
            return ptx::await_previous_launch();
        }
        ResidentBlock<DIM>(p).run();
    }
}

template <int DIM> void launch(const Job & p, void * stream) {
    static_assert(sizeof(Memory<DIM>) <= RESIDENT_SHARED_BYTES);
    const int n_thread = round_up((ROWS + p.n_seq * p.n_query) * WARP, Rope::MOST_PAIRS); // as a Rotator needs
    chained(p.plan.attending, p.plan.n_unit * p.plan.n_split, n_thread, sizeof(Memory<DIM>), stream)
        .run(resident_kernel<DIM>, p);
}

} // namespace

void attend_resident(const Job & job, void * stream) {
    (job.dim == 64 ? launch<64> : job.dim == 128 ? launch<128> : launch<256>)(job, stream);
}

} // namespace ssd::cuda::attention
