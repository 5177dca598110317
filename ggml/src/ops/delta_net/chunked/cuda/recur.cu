// The recurrence over chunks. With S the state before a chunk, and W and M from solve.cuh:
//
//     R = beta (v - gamma S k)     out = gamma S q + R M^T     S = decay S + R W
//
// A consumer warp holds 16 value channels of S in registers, and needs no other. A block has 1, 2 or 4 of them, of one
// head. A producer warp fills a ring of stages with the operands and v. A last warp stores the next histories.

#include "arch/ptx/barrier.cuh"
#include "arch/ptx/copy.cuh"
#include "arch/rows.cuh"
#include "ops/delta_net/chunked/cuda/engines.cuh"
#include "ops/delta_net/chunked/cuda/job.h"
#include "ops/delta_net/chunked/cuda/state.cuh"
#include "recurrent/cuda/convolution.cuh"

#include <cstddef>

namespace ssd::delta_net::chunked {
namespace {

constexpr int LANE_TOKENS = CHUNK / 4;
constexpr int TIGHTEN_EVERY = 8; // chunks

static_assert(WARP_CHANNELS == TILE && LANE_TOKENS == 8 && MOST_WARPS == 4 && 2 * MOST_STAGES * 8 <= BARRIER_BYTES);

enum class Values { F32, BF16, CONVOLVED };

// The block's share of the work.
struct Share {
    SSD_DEVICE Share(const Job & job, int n_warp)
        : n_part(HEAD_WARPS / n_warp), head(blockIdx.x / n_part % job.n_head), seq(blockIdx.x / n_part / job.n_head),
          channel(blockIdx.x % n_part * n_warp * WARP_CHANNELS) {}

    int n_part, head, seq, channel;
};

// One warp's place in the ring.
class Cursor {
  public:
    SSD_DEVICE explicit Cursor(const Plan & plan) : n_stage(plan.n_stage), bytes(stage_bytes(plan.n_warp)) {}

    SSD_DEVICE const char * stage() const { return ptx::swizzled_shared() + BARRIER_BYTES + index * bytes; }
    SSD_DEVICE uint32_t full() const { return ptx::shared_address(ptx::swizzled_shared()) + index * 16; }
    SSD_DEVICE uint32_t empty() const { return full() + 8; }
    SSD_DEVICE void await_full() const { ptx::barrier_wait(full(), parity); }
    SSD_DEVICE void await_empty() const { ptx::barrier_wait(empty(), parity ^ 1); }

    SSD_DEVICE void advance() {
        const bool wraps = ++index == n_stage;
        index = wraps ? 0 : index;
        parity ^= wraps;
    }

  private:
    int n_stage, bytes, index = 0, parity = 0;
};

template <class Operands>
SSD_DEVICE void copy_operands(uint32_t to, const Operands & from, bool bulk_copy, uint32_t barrier) {
    if (!bulk_copy) {
        for (int at = lane() * 16; at < int(sizeof from); at += WARP * 16) {
            ptx::copy_async(to + at, reinterpret_cast<const char *>(&from) + at);
        }
    } else if (lane() == 0) {
        ptx::copy_bulk(to, &from, sizeof from, barrier);
    }
}

template <Values VALUES> SSD_DEVICE void produce(const Job & job, const Plan & plan, const Share & own) {
    constexpr int PER_WORD = VALUES == Values::BF16 ? 2 : 1;
    const int keys = job.gates_channels ? own.head : job.key_head_of(own.head);
    Cursor cursor(plan);
    for (int chunk = job.first_chunk; chunk < job.first_chunk + job.n_chunk; ++chunk, cursor.advance()) {
        const Span span = job.chunks[chunk];
        const uint32_t stage = ptx::shared_address(cursor.stage());
        cursor.await_empty();
        copy_operands(stage, job.keys(own.seq, keys, chunk), plan.bulk_copy, cursor.full());
        copy_operands(stage + sizeof(KeyOperands), job.operands(own.seq, own.head, chunk), plan.bulk_copy,
                      cursor.full());
        for (int row = lane_row(); row < ValueRows::COUNT; row += WARP / 4) {
            const int step = row - CONV_HISTORY, token = span.first + step;
            const bool is_read = step < span.n_token && (step >= 0 || VALUES == Values::CONVOLVED);
            const float * const from = is_read && token < 0 ? job.value_before_start(own.seq, token, own.head)
                                                            : job.v.at(own.seq, is_read ? token : 0, own.head);
            const uint32_t to = stage + OPERAND_BYTES + (ValueRows::offset(row) + lane_column()) * 4;
            SSD_UNROLL
            for (int w = 0; w < MOST_WARPS; ++w) {
                if (w < plan.n_warp && lane_column() < WARP_CHANNELS / PER_WORD) {
                    ptx::copy_async(to + w * sizeof(ValueRows),
                                    from + (own.channel + w * WARP_CHANNELS) / PER_WORD + lane_column(), is_read);
                }
            }
        }
        ptx::arrive_after_copies(cursor.full());
        __syncwarp();
    }
    ptx::copy_commit();
    ptx::copy_wait<0>();
}

// The blocks of a sequence share its channels. The launch before has read the old histories.
SSD_DEVICE void store_histories(const Job & job, const Input & input, int n_head, const Share & own) {
    const HistoryStore & store = input.next_history;
    const int n_block = job.n_head * own.n_part;
    for (int channel = blockIdx.x % n_block * WARP + lane(); channel < n_head * HEAD_DIM; channel += n_block * WARP) {
        for (int window = 0; window < store.n_window; ++window) {
            if (const int slot = store.slot_of(window); slot >= 0 && slot < store.n_slot) {
                const int first = job.n_token - CONV_HISTORY - (store.n_window - 1 - window);
                const float * const from = input.at(own.seq, first, channel / HEAD_DIM) + channel % HEAD_DIM;
                store_history(store.data + slot * store.stride_slot + own.seq * store.stride_seq, channel,
                              {{0, from[0], from[input.stride_token], from[2 * input.stride_token]}});
            }
        }
    }
}

// This lane's two channels of its eight tokens.
template <Values VALUES>
SSD_DEVICE void read_values(Tile (&v)[TOKEN_TILES], const ValueRows & rows, const Quad (&weights)[2]) {
    constexpr bool CONVOLVES = VALUES == Values::CONVOLVED;
    const float * const own = rows.values + ValueRows::offset(lane() % 4 * LANE_TOKENS);
    float taps[2][CONV_HISTORY + LANE_TOKENS];
    SSD_UNROLL
    for (int row = CONVOLVES ? 0 : CONV_HISTORY; row < CONV_HISTORY + LANE_TOKENS; ++row) {
        const float * const from = own + ValueRows::offset(row);
        const float2 pair = VALUES == Values::BF16 ? from_bf16(reinterpret_cast<const uint32_t *>(from)[lane_row()])
                                                   : reinterpret_cast<const float2 *>(from)[lane_row()];
        taps[0][row] = pair.x, taps[1][row] = pair.y;
    }
    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        v[i] = make_tile([&](int r, int j) {
            return CONVOLVES ? convolve(weights[r], -0.f, taps[r] + 4 * i + j) : taps[r][CONV_HISTORY + 4 * i + j];
        });
    }
}

// The first `n_token` of them.
template <Values VALUES>
SSD_DEVICE void write_outputs(const Tile (&y)[TOKEN_TILES], float * to, int64_t stride, int n_token) {
    SSD_UNROLL
    for (int t = 0; t < LANE_TOKENS; ++t, to += stride) {
        const float a = y[t / 4](0, t % 4), b = y[t / 4](1, t % 4);
        if constexpr (VALUES == Values::BF16) {
            ptx::store_word(to, round_pair<GGML_SSD_BF16>(a, b), t < n_token);
        } else {
            ptx::store_pair(to, a, b, t < n_token);
        }
    }
}

SSD_DEVICE Quad of_tile(const float * factors, int i) { return Quad::at(factors + lane() % 4 * LANE_TOKENS + 4 * i); }

// Takes the state over one chunk. The calls to read v and to write the outputs come while products run.
template <class Engine, bool GATES_CHANNELS, class Read, class Write>
SSD_DEVICE void advance(State & state, const char * stage, Read read, Write write) {
    const HeadOperands & head = *reinterpret_cast<const HeadOperands *>(stage + sizeof(KeyOperands));
    const uint32_t keys = ptx::shared_address(stage), operands = keys + sizeof(KeyOperands);
    const float old_unit[2] = {state.unit[0], state.unit[1]};

    Fragment<1> rounded[KEY_TILES];
    SSD_UNROLL
    for (int k = 0; k < KEY_TILES; ++k) {
        rounded[k] = Fragment<1>(state.tiles[k]);
    }
    Tile recalled[TOKEN_TILES] = {}, carried[TOKEN_TILES] = {}, R[TOKEN_TILES];
    Engine::start(rounded, recalled, carried);
    Engine::read(recalled, rounded, keys + offsetof(KeyOperands, k));
    Engine::read(carried, rounded, keys + offsetof(KeyOperands, q));
    read(R);
    Quad of_recall[TOKEN_TILES];
    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        const Quad of_v = of_tile(head.of_v, i);
        of_recall[i] = of_tile(head.of_recall, i);
        R[i] = make_tile([&](int r, int j) { return R[i](r, j) * of_v[j]; });
    }
    const float decay = head.decay;
    Engine::pin(R);
    Engine::template wait<1>(recalled);

    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        R[i] = make_tile(
            [&](int r, int j) { return fmaf(recalled[i](r, j) * of_recall[i][j], -old_unit[r], R[i](r, j)); });
    }
    float inverse[2];
    SSD_UNROLL
    for (int r = 0; r < 2; ++r) {
        inverse[r] = state.set_bound(r, next_bound(state.bound[r], decay, sum_of_magnitudes(R, r) * BC_RANGE));
    }
    Fragment<1> residual[TOKEN_TILES];
    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        residual[i] = Fragment<1>(scale_rows(R[i], inverse));
    }
    // Tensor cores truncate their sums. The chunk's sum starts from zero, so that this bias never builds up in the
    // state.
    Tile mixed[TOKEN_TILES] = {}, added[KEY_TILES] = {};
    Engine::start(residual, mixed, added);
    Engine::mix(mixed, residual, operands + offsetof(HeadOperands, M));
    Engine::update(added, residual, operands + offsetof(HeadOperands, W));
    Engine::template wait<1>(carried, mixed);

    Tile out[TOKEN_TILES];
    SSD_UNROLL
    for (int i = 0; i < TOKEN_TILES; ++i) {
        const Quad of_new = of_tile(head.of_new, i), of_carry = of_tile(head.of_carry, i);
        out[i] = make_tile([&](int r, int j) {
            return fmaf(carried[i](r, j) * of_carry[j], old_unit[r], mixed[i](r, j) * of_new[j] * state.unit[r]);
        });
    }
    write(out);
    Engine::template wait<0>(added);

    SSD_UNROLL
    for (int n = 0; n < KEY_TILES; ++n) {
        const float * const decays = head.decays + n * TILE + lane() % 4 * 2;
        state.tiles[n] = make_tile([&](int r, int j) {
            const float factor = (GATES_CHANNELS ? decays[j / 2 * 8 + j % 2] : decay) * old_unit[r] * inverse[r];
            return fmaf(state.tiles[n](r, j), factor, added[n](r, j));
        });
    }
}

template <class Engine, bool GATES_CHANNELS, Values VALUES>
SSD_DEVICE void consume(const Job & job, const Plan & plan, const Share & own, int index) {
    const int channel = own.channel + index * WARP_CHANNELS, lane_channel = channel + 2 * lane_row();
    const int lane_token = lane() % 4 * LANE_TOKENS;
    const auto snapshot = [&](int i) { return job.snapshot(i, own.seq, own.head) + channel * HEAD_DIM; };
    const float * const first = job.first_chunk    ? job.snapshot(0, own.seq, own.head)
                                : job.first_states ? job.gathered_state(own.seq, own.head)
                                                   : job.first_state(own.seq, own.head);
    State state(first ? first + channel * HEAD_DIM : nullptr);
    Quad weights[2] = {};
    if constexpr (VALUES == Values::CONVOLVED) {
        const float * const from = job.v.conv.weights + (own.head * HEAD_DIM + lane_channel) * CONV_WIDTH;
        weights[0] = Quad::at(from), weights[1] = Quad::at(from + CONV_WIDTH);
    }
    float * const out = job.out.at(own.seq, lane_token, own.head) + lane_channel / (VALUES == Values::BF16 ? 2 : 1);

    Cursor cursor(plan);
    for (int chunk = job.first_chunk; chunk < job.first_chunk + job.n_chunk; ++chunk, cursor.advance()) {
        const Span span = job.chunks[chunk];
        const ValueRows & rows = reinterpret_cast<const ValueRows *>(cursor.stage() + OPERAND_BYTES)[index];
        cursor.await_full();
        advance<Engine, GATES_CHANNELS>(
            state, cursor.stage(), [&](Tile(&v)[TOKEN_TILES]) { read_values<VALUES>(v, rows, weights); },
            [&](const Tile(&y)[TOKEN_TILES]) {
                write_outputs<VALUES>(y, out + span.first * job.out.stride_token, job.out.stride_token,
                                      span.n_token - lane_token);
            });
        ptx::proxy_fence_shared();
        ptx::barrier_arrive(cursor.empty());
        if (const int age = job.chunks.count() - 1 - chunk; age > 0 && age <= job.chunks.n_single) {
            state.store(snapshot(age));
        }
        if (chunk % TIGHTEN_EVERY == TIGHTEN_EVERY - 1) {
            state.tighten_bounds();
        }
    }
    state.store(snapshot(0));
}

template <class Engine, bool GATES_CHANNELS, Values VALUES>
__global__ void __launch_bounds__((MOST_WARPS + 2) * WARP, 1)
    recur_kernel(const __grid_constant__ Job job, const __grid_constant__ Plan plan) {
    if constexpr (Engine::EXISTS) {
        if (threadIdx.x == 0) {
            Cursor cursor(plan);
            for (int i = 0; i < plan.n_stage; ++i, cursor.advance()) {
                ptx::barrier_init(cursor.full(), WARP);
                ptx::barrier_init(cursor.empty(), plan.n_warp * WARP);
            }
            ptx::proxy_fence_shared();
        }
        __syncthreads();
        ptx::await_previous_launch();
        const Share own(job, plan.n_warp);
        if (const int index = warp(); index < plan.n_warp) {
            consume<Engine, GATES_CHANNELS, VALUES>(job, plan, own, index);
        } else if (index == plan.n_warp) {
            produce<VALUES>(job, plan, own);
        } else if (VALUES == Values::CONVOLVED && job.first_chunk + job.n_chunk == job.chunks.count()) {
            store_histories(job, job.q, job.n_key_head, own);
            store_histories(job, job.k, job.n_key_head, own);
            store_histories(job, job.v, job.n_head, own);
        }
    }
}

template <class Engine> auto kernel_for(const Job & job) {
    if (job.gates_channels) {
        return job.convolves() ? recur_kernel<Engine, true, Values::CONVOLVED>
                               : recur_kernel<Engine, true, Values::F32>;
    }
    return job.convolves() ? recur_kernel<Engine, false, Values::CONVOLVED>
           : job.is_bf16   ? recur_kernel<Engine, false, Values::BF16>
                           : recur_kernel<Engine, false, Values::F32>;
}

} // namespace

void recur(const Job & job, const Plan & plan, cudaStream_t stream) {
    const dim3 blocks(job.n_seq * job.n_head * (HEAD_WARPS / plan.n_warp));
    Grid grid{blocks, (plan.n_warp + 1 + job.convolves()) * WARP, plan.shared_bytes, stream, plan.dependent_launch};
    grid.shares_sms = true;
    grid.run(plan.wgmma ? kernel_for<WgmmaEngine>(job) : kernel_for<MmaEngine>(job), job, plan);
}

} // namespace ssd::delta_net::chunked
