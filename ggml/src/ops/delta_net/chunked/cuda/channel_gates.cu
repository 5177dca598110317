// Prepares the operands of a chunk, for a gate in each key channel (KDA). A block of four warps takes one value head:
//
// 1. Each warp reads 16 tokens of q or k, and the gates of 8.
// 2. Four lanes hold a token's k and q, and decay them one token at a time, back to the chunk's start. On the way they
//    meet each earlier k, which gives a row of A and of P. What is left are the operands that read the state.
// 3. Two warps solve for W, and one for M. See solve.cuh.
//
// The decay lies inside the sum over channels. Tensor cores would need it split into a shrinking and a growing factor,
// so this is all F32.

#include "arch/ptx/barrier.cuh"
#include "ops/delta_net/chunked/cuda/solve.cuh"

namespace ssd::delta_net::chunked {
namespace {

constexpr int WARP_TOKENS = CHUNK / PREPARE_WARPS;
constexpr int LANE_QUADS = HEAD_DIM / 16; // of a token that four lanes share

static_assert(WARP_TOKENS * 4 == WARP && PREPARE_WARPS * RUN == 2 * CHUNK);

struct Shared {
    float k[CHUNK][HEAD_DIM], q[CHUNK][HEAD_DIM], decays[CHUNK][HEAD_DIM];
    float sums_of_g[PREPARE_WARPS][HEAD_DIM];
    Square A, P;
    float kappa[CHUNK], rho[CHUNK], beta[CHUNK];
};

SSD_DEVICE void read_gates(const Job & job, const Place & at, Shared & shared) {
    const int first = at.role * WARP_TOKENS, channel = 4 * lane();
    Quad g[WARP_TOKENS], sum{};
    SSD_UNROLL
    for (int i = 0; i < WARP_TOKENS; ++i) {
        const float * const from = job.g_at(at.seq, at.span.first + first + i, at.head) + channel;
        g[i] = first + i < at.span.n_token ? Quad::at(from) : Quad{};
    }
    const Quad bias = job.A ? Quad::at(job.dt_bias + at.head * HEAD_DIM + channel) : Quad{};
    const float A = job.A ? job.A[at.head] : 0;
    SSD_UNROLL
    for (int i = 0; i < WARP_TOKENS; ++i) {
        if (job.A && first + i < at.span.n_token) {
            g[i] = make_quad([&](int j) { return log_decay(g[i][j], bias[j], A); });
        }
        sum = make_quad([&](int j) { return sum[j] + g[i][j]; });
        make_quad([&](int j) { return expf(g[i][j]); }).store(shared.decays[first + i] + channel);
    }
    sum.store(shared.sums_of_g[at.role] + channel);
    if (at.role == 0) {
        shared.beta[lane()] =
            lane() < at.span.n_token ? activate_beta(job, *job.beta_at(at.seq, at.span.first + lane(), at.head)) : 0;
    }
}

SSD_DEVICE uint2 round_quad(const Quad & x) {
    return {round_pair<GGML_SSD_F16>(x[0], x[1]), round_pair<GGML_SSD_F16>(x[2], x[3])};
}

SSD_DEVICE void decay_rows(int role, Shared & shared, KeyOperands & to) {
    const int token = role * WARP_TOKENS + lane_row();
    const float of_row = shared.kappa[token] * shared.beta[token] * shared.kappa[token];
    const auto quad_of = [](const float * row, int i) { return Quad::at(row + 16 * i + lane_column()); };
    Quad k[LANE_QUADS], q[LANE_QUADS];
    SSD_UNROLL
    for (int i = 0; i < LANE_QUADS; ++i) {
        k[i] = quad_of(shared.k[token], i);
        q[i] = quad_of(shared.q[token], i);
    }
    for (int source = (role + 1) * WARP_TOKENS - 1; source >= 0; --source) {
        float kk = 0, qk = 0;
        if (source <= token) {
            SSD_UNROLL
            for (int i = 0; i < LANE_QUADS; ++i) {
                const Quad earlier = quad_of(shared.k[source], i), decay = quad_of(shared.decays[source], i);
                SSD_UNROLL
                for (int j = 0; j < 4; ++j) {
                    kk = fmaf(k[i][j], earlier[j], kk);
                    qk = fmaf(q[i][j], earlier[j], qk);
                    k[i].v[j] *= decay[j];
                    q[i].v[j] *= decay[j];
                }
            }
        }
        kk = row_sum(kk), qk = row_sum(qk);
        if (lane_column() == 0) {
            shared.A.rows[token][source] = of_row * kk;
            shared.P.rows[token][source] = qk;
        }
    }
    SSD_UNROLL
    for (int i = 0; i < LANE_QUADS; ++i) {
        word_at<uint2>(to.k, token, 16 * i + lane_column()) = round_quad(k[i]);
        word_at<uint2>(to.q, token, 16 * i + lane_column()) = round_quad(q[i]);
    }
}

SSD_DEVICE void solve_channels(const Shared & shared, int channel, HeadOperands & to) {
    const auto pair_of = [&](const float * row) { return *reinterpret_cast<const float2 *>(row + channel); };
    float x[CHUNK][2];
    float2 to_end{1, 1};
    SSD_UNROLL
    for (int t = CHUNK - 1; t >= 0; --t) {
        const float2 k = pair_of(shared.k[t]), decay = pair_of(shared.decays[t]);
        x[t][0] = k.x * to_end.x;
        x[t][1] = k.y * to_end.y;
        to_end = {to_end.x * decay.x, to_end.y * decay.y};
    }
    solve_W(x, shared.A, channel, to);
}

SSD_DEVICE void solve_outputs(const Shared & shared, HeadOperands & to) {
    float x[CHUNK][1];
    SSD_UNROLL
    for (int first = 0; first < CHUNK; first += 4) {
        const Quad P = Quad::at(shared.P.rows[lane()] + first);
        SSD_UNROLL
        for (int j = 0; j < 4; ++j) {
            x[first + j][0] = first + j <= lane() ? P[j] : 0;
        }
    }
    solve_M(x, shared.A, to);
}

SSD_DEVICE void store_decays(const Shared & shared, HeadOperands & to) {
    const Quad decays[] = {make_quad([&](int j) {
        const auto sum = [&](int part) { return shared.sums_of_g[part][4 * lane() + j]; };
        return expf((sum(0) + sum(1)) + (sum(2) + sum(3)));
    })};
    decays[0].store(to.decays + 4 * lane());
    if (const float largest = warp_max(largest_magnitude(decays)); lane() == 0) {
        to.decay = largest;
    }
}

__global__ void __launch_bounds__(PREPARE_THREADS, 3) channel_gates_kernel(const __grid_constant__ Job job) {
    if constexpr (HAS_ASYNC_COPIES) {
        ptx::release_next_launch();
        Shared & shared = *reinterpret_cast<Shared *>(dynamic_shared());
        const Place at(job, job.n_head);
        HeadOperands & to = job.operands(at.seq, at.head, at.chunk);
        const bool is_q = at.role >= 2;
        const int first = at.role % 2 * RUN;
        read_run(job, is_q ? job.q : job.k, at, job.key_head_of(at.head), first, is_q ? shared.rho : shared.kappa,
                 [&](int t, const Quad & x) { x.store((is_q ? shared.q : shared.k)[first + t] + 4 * lane()); });
        read_gates(job, at, shared);
        __syncthreads();
        decay_rows(at.role, shared, job.keys(at.seq, at.head, at.chunk));
        __syncthreads();
        if (at.role < 2) {
            solve_channels(shared, at.role * 2 * WARP + 2 * lane(), to);
        } else if (at.role == 2) {
            solve_outputs(shared, to);
        } else {
            store_factors(shared.kappa[lane()], shared.rho[lane()] * job.scale, shared.beta[lane()], 1, to);
            store_decays(shared, to);
        }
        if (at.gathers_caches(job)) {
            gather_caches(job, at.seq, at.head);
        }
    }
}

} // namespace

void prepare_channel_gates(const Job & job, cudaStream_t stream) {
    Grid grid{dim3(job.n_chunk * job.n_seq * job.n_head), PREPARE_THREADS, int(sizeof(Shared)), stream};
    grid.shares_sms = true;
    grid.run(channel_gates_kernel, job);
}

} // namespace ssd::delta_net::chunked
