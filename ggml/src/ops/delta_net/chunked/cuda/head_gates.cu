// Prepares the operands of a chunk, for one gate in each head. A block of four warps takes one key head, and
// up to three of its value heads:
//
// 1. Each warp reads 16 tokens of q or k, and splits them into two F16 terms.
// 2. Each multiplies 16 rows of k k^T or q k^T, which the value heads share.
// 3. For each value head, a warp applies the decays and solves for M, and two solve for W. See solve.cuh.
//
// The decay from s to t is the product of the tokens' own decays, so it has neither a difference of running sums nor a
// growing exponential.

#include "arch/ptx/barrier.cuh"
#include "ops/delta_net/chunked/cuda/operands.cuh"
#include "ops/delta_net/chunked/cuda/solve.cuh"

namespace ssd::delta_net::chunked {
namespace {

constexpr int BATCH = 3; // value heads of a block

struct System {
    Square A;
    float to_end[CHUNK]; // each token's decay
};

struct Shared {
    TokenMatrix k[2]; // high and low terms
    union {
        TokenMatrix q[2];
        System systems[BATCH];
    };
    Square kk, qk;
    float kappa[CHUNK], rho[CHUNK];
};

static_assert(sizeof(Shared) <= 48 * 1024 && BATCH <= PREPARE_WARPS && PREPARE_WARPS == 2 * TOKEN_TILES);

SSD_ANYWHERE int n_batch(const Job & job) { return ceil_div(job.heads_per_key(), BATCH); }

// Where several blocks share a key head, they store the same operands.
SSD_DEVICE void split_run(const Job & job, const Place & at, int key_head, Shared & shared) {
    const bool is_q = at.role >= TOKEN_TILES;
    KeyOperands & keys = job.keys(at.seq, key_head, at.chunk);
    TokenMatrix * const terms = is_q ? shared.q : shared.k;
    TokenMatrix & operand = is_q ? keys.q : keys.k;
    const int first = at.role % TOKEN_TILES * RUN;
    read_run(job, is_q ? job.q : job.k, at, key_head, first, is_q ? shared.rho : shared.kappa,
             [&](int t, const Quad & x) {
                 const Split a(x[0], x[1]), b(x[2], x[3]);
                 word_at<uint2>(operand, first, 4 * lane(), t) = {a.high, b.high};
                 word_at<uint2>(terms[0], first, 4 * lane(), t) = {a.high, b.high};
                 word_at<uint2>(terms[1], first, 4 * lane(), t) = {a.low, b.low};
             });
}

// Tensor cores truncate their sums, so the small products have their own.
SSD_DEVICE void multiply_rows(int role, Shared & shared) {
    constexpr int LOW = sizeof(TokenMatrix);
    const bool is_q = role >= TOKEN_TILES;
    const int row_tile = role % TOKEN_TILES;
    const uint32_t left = ptx::shared_address(is_q ? shared.q : shared.k), right = ptx::shared_address(shared.k);
    Tile large[TOKEN_TILES] = {}, small[TOKEN_TILES] = {};
    SSD_UNROLL
    for (int k = 0; k < KEY_TILES; ++k) {
        uint32_t a[2][4], b[2][4];
        ptx::load_matrices(a[0], left + tile_offset<Second::TOKENS>(row_tile, k));
        ptx::load_matrices(a[1], left + tile_offset<Second::TOKENS>(row_tile, k) + LOW);
        SSD_UNROLL
        for (int i = 0; i < TOKEN_TILES; ++i) {
            ptx::load_matrices(b[0], right + tile_offset<Second::CHANNELS>(i, k));
            ptx::load_matrices(b[1], right + tile_offset<Second::CHANNELS>(i, k) + LOW);
            add_product(small[i], a[1], b[0]);
            add_product(large[i], a[0], b[0]);
            add_product(small[i], a[0], b[1]);
        }
    }
    SSD_UNROLL
    for (int n = 0; n < 2 * TOKEN_TILES; ++n) {
        const int r = n / TOKEN_TILES, i = n % TOKEN_TILES;
        float * const row = (is_q ? shared.qk : shared.kk).rows[token_at(row_tile * TILE + 8 * r + lane_row())];
        make_quad([&](int j) { return large[i](r, j) + small[i](r, j); }).store(row + lane() % 4 * 8 + 4 * i);
    }
}

// Of lane t's token.
struct Gates {
    float g, beta;
};

// As they lie in memory. Past the chunk's end they are zero.
SSD_DEVICE Gates read_gates(const Job & job, const Place & at, int head) {
    const int token = at.span.first + lane();
    return lane() < at.span.n_token ? Gates{*job.g_at(at.seq, token, head), *job.beta_at(at.seq, token, head)}
                                    : Gates{};
}

SSD_DEVICE Gates activate(const Job & job, const Place & at, int head, const Gates & raw) {
    if (lane() >= at.span.n_token) {
        return {};
    }
    return {job.A ? log_decay(raw.g, job.dt_bias[head], job.A[head]) : raw.g, activate_beta(job, raw.beta)};
}

// Lane t builds row t of A and of P.
SSD_DEVICE void apply_decays(const Job & job, const Gates & gates, const Shared & shared, System & system,
                             float (&P)[CHUNK][1], HeadOperands & to) {
    const float own_decay = expf(gates.g), kappa = shared.kappa[lane()], of_row = kappa * gates.beta * kappa;
    float decay = 0;
    SSD_UNROLL
    for (int first = CHUNK - 4; first >= 0; first -= 4) {
        const Quad kk = Quad::at(shared.kk.rows[lane()] + first), qk = Quad::at(shared.qk.rows[lane()] + first);
        Quad decays;
        SSD_UNROLL
        for (int j = 3; j >= 0; --j) {
            decays.v[j] = lane() == first + j ? 1 : decay;
            decay = decays[j] * __shfl_sync(ALL_LANES, own_decay, first + j);
            P[first + j][0] = decays[j] * qk[j];
        }
        make_quad([&](int j) { return of_row * kk[j] * decays[j]; }).store(system.A.rows[lane()] + first);
        if (lane() == CHUNK - 1) {
            decays.store(system.to_end + first);
        }
    }
    store_factors(kappa, shared.rho[lane()] * job.scale, gates.beta, decay, to);
    // The state meets this one again and again, so it is rounded once.
    if (const float whole = expf(warp_sum(gates.g)); lane() == 0) {
        to.decay = whole;
    }
}

SSD_DEVICE void solve_channels(Shared & shared, const System & system, int channel, HeadOperands & to) {
    float x[CHUNK][2];
    SSD_UNROLL
    for (int t = 0; t < CHUNK; ++t) {
        const float2 high = Split::widen(word_at<uint32_t>(shared.k[0], 0, channel, t));
        const float2 low = Split::widen(word_at<uint32_t>(shared.k[1], 0, channel, t));
        x[t][0] = (high.x + low.x) * system.to_end[t];
        x[t][1] = (high.y + low.y) * system.to_end[t];
    }
    solve_W(x, system.A, channel, to);
}

__global__ void __launch_bounds__(PREPARE_THREADS, 4) head_gates_kernel(const __grid_constant__ Job job) {
    if constexpr (HAS_ASYNC_COPIES) {
        ptx::release_next_launch();
        Shared & shared = *reinterpret_cast<Shared *>(dynamic_shared());
        const Place at(job, job.n_key_head * n_batch(job));
        const int key_head = at.head % job.n_key_head, first = at.head / job.n_key_head * BATCH;
        const int n_head = lesser(int(BATCH), job.heads_per_key() - first);
        const auto head = [&](int index) { return job.value_head_of(key_head, first + index); };
        const bool has_head = at.role < n_head;

        const Gates raw = has_head ? read_gates(job, at, head(at.role)) : Gates{};
        split_run(job, at, key_head, shared);
        __syncthreads();
        multiply_rows(at.role, shared);
        const Gates gates = has_head ? activate(job, at, head(at.role), raw) : Gates{};
        __syncthreads();
        float P[CHUNK][1];
        if (has_head) {
            apply_decays(job, gates, shared, shared.systems[at.role], P, job.operands(at.seq, head(at.role), at.chunk));
        }
        __syncthreads();
        if (has_head) {
            solve_M(P, shared.systems[at.role].A, job.operands(at.seq, head(at.role), at.chunk));
        }
        for (int half = PREPARE_WARPS - 1 - at.role; half < 2 * n_head; half += PREPARE_WARPS) {
            solve_channels(shared, shared.systems[half / 2], half % 2 * 2 * WARP + 2 * lane(),
                           job.operands(at.seq, head(half / 2), at.chunk));
        }
        for (int index = 0; index < n_head && at.gathers_caches(job); ++index) {
            gather_caches(job, at.seq, head(index));
        }
    }
}

} // namespace

void prepare_head_gates(const Job & job, cudaStream_t stream) {
    Grid grid{dim3(job.n_chunk * job.n_seq * job.n_key_head * n_batch(job)), PREPARE_THREADS, int(sizeof(Shared)),
              stream};
    grid.shares_sms = true;
    grid.run(head_gates_kernel, job);
}

} // namespace ssd::delta_net::chunked
