// A mixer of short sequences, token by token in F32:
//
//     q, k, v = silu(conv(rows))     g = softplus(alpha + dt_bias) A     beta = sigmoid(b)
//     S = S exp(g)     S = S + beta (v - S k) k^T     y = scale S q      with q and k of unit length
//     out = y / sqrt(mean(y^2) + epsilon) factors                        where factors = weights silu(z)
//
// With KDA each key channel has a g of its own, and the gate is sigmoid(z).
//
// A block of 256 threads has 32 or 64 value channels of one head of one sequence. It holds their state in registers
// from its one read, which does not wait for the launch before, to its one write. Tokens pass through shared memory a
// tile at a time: a thread convolves one channel of q or k, and then a warp finds one token's lengths and gates.
//
// No block waits for another. The norm spans blocks, so commit_mixer() applies it. That also writes what another block
// may still have to read: the histories, and the state of a sequence that is crossed. A lone mixer has no commit. Each
// block stores the history of its own v, and the last of a key head to have read the history of q and k stores that.

#include "arch/ptx/barrier.cuh"
#include "ops/delta_net/short_delta_net/cuda/recurrence.cuh"
#include "ops/delta_net/short_delta_net/kernels.h"
#include "recurrent/cache_rows.h"
#include "recurrent/cuda/convolution.cuh"
#include "recurrent/kernels.h"
#include "runtime/cuda/chained.h"
#include "runtime/scratch.h"

namespace ssd::short_delta_net {
namespace {

constexpr int THREADS = 2 * HEAD_DIM;

struct Job : Problem {
    CacheRows written;                    // only the rows of the snapshots
    float *outputs, *factors, *histories; // see Plan
    int * crossed;
    unsigned * tickets;
};

template <int CHANNELS, int COUNT, bool IS_KDA> struct alignas(16) Tokens {
    float q_and_k[COUNT][2 * HEAD_DIM];
    float decays[IS_KDA ? COUNT : 1][HEAD_DIM];
    float v[COUNT][CHANNELS];
    Factors factors[COUNT];
};

// A block's place, and a thread's parts in it. The first CHANNELS threads also have a channel of v, and the next of z.
// With KDA, those that have a channel of k have its g as well.
template <int CHANNELS> struct Block {
    SSD_DEVICE explicit Block(const Job & m)
        : m(m), p(m.mixer), seq(blockIdx.y), first_channel(blockIdx.x * CHANNELS), head(first_channel / HEAD_DIM),
          key_head(p.key_head_of(head)), own(first_channel + threadIdx.x % CHANNELS) {}

    SSD_DEVICE static bool has_v() { return threadIdx.x < CHANNELS; }
    SSD_DEVICE static bool has_z() { return !has_v() && threadIdx.x < 2 * CHANNELS; }

    SSD_DEVICE static bool has_k() { return threadIdx.x >= HEAD_DIM; }
    SSD_DEVICE const delta_net::Input & q_or_k() const { return has_k() ? p.k : p.q; }
    SSD_DEVICE const delta_net::Heads & v_or_z() const { return has_v() ? p.v : p.norm.z; }
    SSD_DEVICE int own_key() const { return key_head * HEAD_DIM + threadIdx.x % HEAD_DIM; }

    // Among those of a row of the histories.
    SSD_DEVICE int key_channel() const { return has_k() * m.key_channels() + own_key(); }
    SSD_DEVICE int value_channel() const { return 2 * m.key_channels() + own; }

    // A key head's first block hands the histories of its q and k to the commit.
    SSD_DEVICE bool leads() const { return first_channel == p.value_head_of(key_head, 0) * HEAD_DIM; }

    // For all threads.
    SSD_DEVICE bool is_crossed() const {
        bool found = false;
#pragma unroll 1
        for (int other = threadIdx.x; other < p.n_seq; other += THREADS) {
            found |= other != seq && m.written.writes_row(seq, p.ids[other], p.n_snapshot);
        }
        return __syncthreads_or(found);
    }

    // Of the first window; NULL if the host would drop a lone mixer's.
    SSD_DEVICE float * next_history() const {
        const HistoryStore & store = p.q.next_history;
        if (m.is_lone()) {
            const int slot = store.slot_of(0);
            return slot >= 0 && slot < store.n_slot ? store.data + slot * store.stride_slot : nullptr;
        }
        return m.histories + int64_t(seq) * store.n_window * m.history_size();
    }

    SSD_DEVICE int64_t row(int token) const { return (int64_t(seq) * p.n_token + token) * m.d_inner(); }

    const Job & m;
    const delta_net::Problem & p;
    int seq, first_channel, head, key_head;
    int own; // the thread's channel of v or z
};

// One value of each token. All that can be is worked out before the wait for the launch before.
struct Stream {
    SSD_DEVICE Stream(const float * first, int64_t stride) : first(computed_here(first)), stride(int(stride)) {}

    SSD_DEVICE float operator[](int token) const {
        return __uint_as_float(ptx::load_word(first + int64_t(token) * stride, true));
    }

    const float * first;
    int stride;
};

// A thread that has neither v nor z reads some z too.
struct Streams {
    template <int CHANNELS>
    SSD_DEVICE Streams(const Block<CHANNELS> & block, bool is_kda)
        : q_or_k(block.q_or_k().at(block.seq, 0, 0) + block.own_key(), block.q_or_k().stride_token),
          v_or_z(block.v_or_z().at(block.seq, 0, block.head) + block.own % HEAD_DIM, block.v_or_z().stride_token),
          alpha(block.p.g_at(block.seq, 0, block.head) + (is_kda ? threadIdx.x % HEAD_DIM : 0), block.p.g.stride_token),
          beta(block.p.beta_at(block.seq, 0, block.head), block.p.beta.stride_token) {}

    Stream q_or_k, v_or_z, alpha, beta;
};

// What a thread reads for a tile. Tokens past the end repeat the last, so that no load has a branch of its own.
template <int COUNT, bool IS_KDA> struct Share {
    SSD_DEVICE Share(const Streams & streams, int first, int n_token) {
        SSD_UNROLL
        for (int t = 0; t < COUNT; ++t) {
            const int token = lesser(first + t, n_token - 1);
            q_or_k[t] = streams.q_or_k[token];
            v_or_z[t] = streams.v_or_z[token];
            if (IS_KDA) {
                alphas[t] = streams.alpha[token];
            }
        }
        const int token = lesser(first + int(threadIdx.x / WARP), n_token - 1);
        if (!IS_KDA) {
            alphas[0] = streams.alpha[token];
        }
        beta = streams.beta[token];
    }

    float q_or_k[COUNT], v_or_z[COUNT], beta;
    float alphas[IS_KDA ? COUNT : 1]; // of the thread's channel, or of the warp's token
};

// A thread's channels of the convolution, as the tokens pass.
template <int CHANNELS> struct Windows {
    SSD_DEVICE explicit Windows(const Block<CHANNELS> & block)
        : key(block.q_or_k().conv, block.p.first_history(block.q_or_k(), block.seq), block.own_key(), false),
          value(block.p.v.conv, block.p.first_history(block.p.v, block.seq), block.own, false),
          norm_weight(block.p.norm.weights[block.own % HEAD_DIM]), next(computed_here(block.next_history())),
          stores_keys(computed_here(int(!block.m.is_lone() && block.leads()))) {
        key.wind_back();
        value.wind_back();
    }

    // Fills the tile's q, k and v, and writes the norm's factors and the histories that are due.
    template <int COUNT, bool IS_KDA>
    SSD_DEVICE void pass(const Block<CHANNELS> & block, const Share<COUNT, IS_KDA> & share, int first, int count,
                         Tokens<CHANNELS, COUNT, IS_KDA> & tile) {
        const int first_window = COUNT == 1 ? 0 : first - (block.p.n_token - block.p.q.next_history.n_window);
        const auto convolve_to = [&](Window & window, int channel, const float (&inputs)[COUNT], float * to, int pitch,
                                     bool stores) {
            SSD_UNROLL
            for (int t = 0; t < COUNT; ++t) {
                window.slide(inputs[t]);
                to[t * pitch] = window.convolved();
                if (stores && t < count && first_window + t >= 0) {
                    store_history(next + (first_window + t) * block.m.history_size(), channel, window.values);
                }
            }
        };
        convolve_to(key, block.key_channel(), share.q_or_k, tile.q_and_k[0] + threadIdx.x, 2 * HEAD_DIM, stores_keys);
        if (block.has_v()) {
            convolve_to(value, block.value_channel(), share.v_or_z, tile.v[0] + threadIdx.x, CHANNELS, next);
        } else if (block.has_z()) {
            float * const factors = block.m.factors + block.row(first) + block.own;
            SSD_UNROLL
            for (int t = 0; t < COUNT; ++t) {
                const float z = share.v_or_z[t], factor = norm_weight * (IS_KDA ? sigmoid(z) : silu(z));
                ptx::store_word(factors + t * block.m.d_inner(), __float_as_uint(factor), t < count);
            }
        }
    }

    Window key, value;
    float norm_weight;
    float * next; // see Block::next_history()
    bool stores_keys;
};

// With a tile of SHORT_TILE or fewer tokens there is only one, and the next product's block fits beside this.
template <int CHANNELS, int COUNT, bool IS_KDA>
__global__ void __launch_bounds__(THREADS, COUNT <= SHORT_TILE ? 3 : 2) mix_kernel(const __grid_constant__ Job m) {
    constexpr int ROWS = CHANNELS * ROW_LANES / THREADS;
    static_assert(ROWS * THREADS == CHANNELS * ROW_LANES && CHANNELS % WARP == 0 && COUNT <= THREADS / WARP);
    __shared__ Tokens<CHANNELS, COUNT, IS_KDA> tile;
    ptx::release_next_launch();
    const Block<CHANNELS> block(m);
    const delta_net::Problem & p = m.mixer;
    if (block.head >= p.n_head) {
        return ptx::await_previous_launch();
    }
    if (!m.is_settled) {
        ptx::await_previous_launch();
    }
    const int seq = block.seq, in_block = threadIdx.x / ROW_LANES * ROWS, channel = block.first_channel + in_block;
    const float * const first_state = p.first_state(seq, 0);
    State<ROWS> state(first_state ? first_state + int64_t(channel) * HEAD_DIM : nullptr);
    Windows<CHANNELS> windows(block);
    const float A = p.A[block.head],
                dt_bias = p.dt_bias[IS_KDA ? block.head * HEAD_DIM + threadIdx.x % HEAD_DIM : block.head];
    const auto g_of = [&](float alpha) { return exact_softplus(alpha + dt_bias) * A; };
    const bool crossed = m.may_cross() && block.is_crossed();
    const Streams streams(block, IS_KDA);
    ptx::await_previous_launch();

    const int n_token = COUNT == 1 ? 1 : p.n_token;
    const int64_t stride_snapshot = crossed ? p.n_seq * m.state_size() : p.stride_snapshot;
    float * const snapshots =
        (crossed ? m.waiting_states : p.state_out) + seq * m.state_size() + int64_t(channel) * HEAD_DIM;
    const unsigned last_ticket = p.heads_per_key() * (HEAD_DIM / CHANNELS) - 1;
    unsigned ticket = last_ticket + 1;
    Share<COUNT, IS_KDA> share(streams, 0, n_token);
    for (int first = 0; first < (COUNT <= SHORT_TILE ? 1 : n_token); first += COUNT) {
        const int count = lesser(COUNT, n_token - first);
        const bool has_more = COUNT > SHORT_TILE && first + COUNT < n_token;
        windows.pass(block, share, first, count, tile);
        SSD_UNROLL
        for (int t = 0; t < (IS_KDA ? COUNT : 0); ++t) {
            if (block.has_k() && t < count) {
                tile.decays[t][threadIdx.x % HEAD_DIM] = expf(g_of(share.alphas[t]));
            }
        }
        const float g = IS_KDA ? 0 : g_of(share.alphas[0]), beta = p.beta_is_logit ? sigmoid(share.beta) : share.beta;
        if (has_more) {
            share = Share<COUNT, IS_KDA>(streams, first + COUNT, n_token);
        }
        __syncthreads();
        if (COUNT == 1 && m.is_lone() && threadIdx.x == THREADS - 1) {
            ticket = atomicInc(m.tickets + block.key_head, last_ticket);
        }
        if (const int t = threadIdx.x / WARP; t < count) {
            const Factors f = factors_of(tile.q_and_k[t], tile.q_and_k[t] + HEAD_DIM, g, beta, p.scale, p.qk_epsilon);
            if (lane() == 0) {
                tile.factors[t] = f;
            }
        }
        __syncthreads();
#pragma unroll 1
        for (int t = 0; t < count; ++t) {
            if (IS_KDA) {
                state.decay(tile.decays[t]);
            }
            state.advance(tile.q_and_k[t], tile.q_and_k[t] + HEAD_DIM, tile.v[t] + in_block, tile.factors[t],
                          m.outputs + block.row(first + t) + channel);
            if (const int back = n_token - 1 - first - t; back < p.n_snapshot) {
                state.store(snapshots + back * stride_snapshot);
            }
        }
        if (has_more) {
            __syncthreads();
        }
    }

    if (COUNT == 1 && m.is_lone()) {
        if (__syncthreads_or(ticket == last_ticket) && windows.next) {
            store_history(windows.next, block.key_channel(), windows.key.values);
        }
    } else if (blockIdx.x == 0 && threadIdx.x == 0) {
        m.crossed[seq] = crossed;
    }
}

template <int CHANNELS, bool IS_KDA> auto kernel_for(int n_token) {
    const int count = tile_tokens(n_token);
    return count == 1            ? mix_kernel<CHANNELS, 1, IS_KDA>
           : count == SHORT_TILE ? mix_kernel<CHANNELS, SHORT_TILE, IS_KDA>
                                 : mix_kernel<CHANNELS, LONG_TILE, IS_KDA>;
}

template <int CHANNELS> auto kernel_for(const delta_net::Problem & p) {
    return p.gates_channels ? kernel_for<CHANNELS, true>(p.n_token) : kernel_for<CHANNELS, false>(p.n_token);
}

Job job_of(const Problem & problem, const Plan & plan, char * scratch, unsigned * tickets) {
    const auto floats = [&](int64_t offset) { return reinterpret_cast<float *>(scratch + offset); };
    Job job{problem,
            {},
            problem.is_lone() ? problem.lone_output : floats(plan.outputs),
            problem.is_lone() ? problem.lone_output + problem.d_inner() : floats(plan.factors),
            floats(plan.histories),
            reinterpret_cast<int *>(scratch + plan.crossed),
            tickets};
    if (const delta_net::Problem & p = problem.mixer; problem.may_cross()) {
        job.written.first_row = int((p.state_out - p.state_in) / problem.state_size());
        job.written.snapshot_rows = int(p.stride_snapshot / problem.state_size());
        job.waiting_states = problem.waiting_states ? problem.waiting_states : floats(plan.waiting_states);
    }
    return job;
}

} // namespace

void mix(const Problem & problem, const Plan & plan, void * scratch, unsigned * tickets, int ordinal, void * stream) {
    const OnDevice device(ordinal);
    const delta_net::Problem & p = problem.mixer;
    const Job job = job_of(problem, plan, align_scratch(scratch), tickets);
    chained(plan.mixing, dim3(job.d_inner() / plan.block_channels, p.n_seq), THREADS, 0, stream)
        .run(plan.block_channels == NARROW ? kernel_for<NARROW>(p) : kernel_for<WIDE>(p), job);
    if (problem.is_lone()) {
        return;
    }
    const int n_row = p.n_seq * p.n_token * p.n_head; // each has weights of its own
    const FinishProblem finish{job.outputs,
                               p.norm.out.data,
                               job.factors,
                               p.norm.epsilon,
                               n_row,
                               n_row,
                               HEAD_DIM,
                               job.waiting_states,
                               p.state_out,
                               p.stride_snapshot,
                               p.n_seq * job.state_size(),
                               p.n_snapshot};
    commit_mixer(
        {finish, p.q.next_history, job.histories, job.crossed, p.n_seq, job.history_size(), job.state_size(), false},
        plan.committing, ordinal, stream);
}

} // namespace ssd::short_delta_net
