// Within a chunk, with a_t = exp(d_t A), u_t = d_t x_t and D[t][s] = a_(s+1) ... a_t:
//
//     y_t = (a_0 ... a_t) S C_t + sum over s <= t of D[t][s] (C_t . B_s) u_s
//     S  <- (a_0 ... a_last) S  + sum over s of D[last][s] u_s B_s^T
//
// The state is kept transposed, so that all three products run their vectors along a head's channels. Each thread owns
// whole heads, and takes those of one group together to share C B^T.

#include "ops/mamba2/scan/cpu/scan.h"

#include "ops/mamba2/scan/cpu/activations.h"
#include "ops/mamba2/scan/cpu/matmul.h"
#include "ops/mamba2/scan/cpu/rows.h"
#include "ops/mamba2/scan/history.h"
#include "ops/mamba2/scan/layouts.h"
#include "runtime/cpu.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ssd::cpu {
namespace {

// Decays pass through the subnormal range on their way to zero, where x86 is a hundred times slower.
class FlushSubnormals {
#ifdef __x86_64__
  public:
    FlushSubnormals() { _mm_setcsr(saved | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO); }
    ~FlushSubnormals() { _mm_setcsr(saved); }

  private:
    static constexpr unsigned FLUSH_TO_ZERO = 0x8000, DENORMALS_ARE_ZERO = 0x40;
    const unsigned saved = _mm_getcsr();
#endif
};

void transpose(const float * in, int64_t in_pitch, int n_row, int n_column, float * out, int64_t out_pitch) {
    constexpr int BAND = 16; // rows of `in`, so that a line of `out` is written at once
    for (int band = 0; band < n_row; band += BAND) {
        for (int column = 0; column < n_column; ++column) {
            for (int row = band; row < lesser(band + BAND, n_row); ++row) {
                out[column * out_pitch + row] = in[row * in_pitch + column];
            }
        }
    }
}

template <int WIDTH, int MAX_VECTORS> class Worker {
  public:
    Worker(const ScanProblem & problem, char * scratch) : p(problem), layout(problem), scratch(scratch) {
        std::memset(scratch + layout.B, 0, layout.bytes - layout.B); // the padding stays zero
    }

    // Takes the pairs of sequence and head numbered [begin, end).
    void run(int64_t begin, int64_t end) {
        const Chunking chunking(p, CHUNK);
        while (begin < end) {
            const int head = int(begin % p.n_head);
            const int left_in_group = p.heads_per_group() - head % p.heads_per_group();
            const int n_head = int(lesser<int64_t>(lesser(MAX_HEADS, left_in_group), end - begin));
            scan_heads(chunking.sequence(int(begin / p.n_head)), head, n_head);
            begin += n_head;
        }
    }

  private:
    float * at(int64_t offset) const { return reinterpret_cast<float *>(scratch + offset); }
    int64_t state_size() const { return int64_t(layout.d_state) * layout.head_dim; }
    float * state(int i) const { return at(layout.states) + i * state_size(); }
    static void product(const Product & operands) { multiply<WIDTH, MAX_VECTORS>(operands); }

    void scan_heads(const Sequence & seq, int first_head, int n_head) {
        std::memset(state(0), 0, n_head * state_size() * sizeof(float));
        for (int i = 0; i < n_head; ++i) {
            if (const float * first = p.first_state(seq.index, first_head + i)) {
                transpose(first, p.d_state, p.head_dim, p.d_state, state(i), layout.head_dim);
            }
        }
        for (int c = 0; c < seq.n_chunk; ++c) {
            const Chunk chunk = seq.chunk(c);
            prepare_group(seq, chunk, first_head / p.heads_per_group());
            for (int i = 0; i < n_head; ++i) {
                advance_head(seq, chunk, first_head + i, state(i));
                if (chunk.snapshot >= 0) {
                    transpose(state(i), layout.head_dim, p.d_state, p.head_dim,
                              p.snapshot(chunk.snapshot, seq.index, first_head + i), p.d_state);
                }
            }
        }
    }

    void prepare_group(const Sequence & seq, const Chunk & chunk, int group) {
        const int N = layout.d_state;
        read_rows(p.B, p.conv_B(), seq, chunk, group * p.d_state, p.d_state, at(layout.B), N);
        read_rows(p.C, p.conv_C(), seq, chunk, group * p.d_state, p.d_state, at(layout.C), N);
        transpose(at(layout.B), N, chunk.n_token, p.d_state, at(layout.B_transposed), CHUNK);
        product({at(layout.gram), nullptr, 0, at(layout.C), N, 1, at(layout.B_transposed), chunk.n_token, CHUNK,
                 p.d_state, false});
    }

    void advance_head(const Sequence & seq, const Chunk & chunk, int head, float * S) {
        const int N = layout.d_state, P = layout.head_dim, n = chunk.n_token;
        float *const x = at(layout.x), *const u = at(layout.u), *const y = at(layout.y);
        float * const masked = at(layout.masked);
        const float * const gram = at(layout.gram);

        float dt[CHUNK];
        read_rows(p.dt, {}, seq, chunk, head, 1, dt, 1);
        read_rows(p.x, p.conv, seq, chunk, head * p.head_dim, p.head_dim, x, P);

        float from_start[CHUNK] = {}; // a_0 ... a_t
        float from_token[CHUNK] = {}; // row t of D
        double log_decay = 0;         // of the chunk; an error here would compound over the sequence
        for (int t = 0; t < n; ++t) {
            const float d = softplus(p.dt_bias ? dt[t] + p.dt_bias[head] : dt[t]);
            const float a = std::exp(d * p.A[head]);
            log_decay += d * p.A[head];
            from_start[t] = t ? from_start[t - 1] * a : a;
            for (int s = 0; s < CHUNK; ++s) {
                from_token[s] = s == t ? 1.0f : from_token[s] * a;
                masked[t * CHUNK + s] = s <= t ? gram[t * CHUNK + s] * from_token[s] : 0.0f;
            }
            for (int i = t * P; i < (t + 1) * P; ++i) {
                u[i] = d * x[i];
            }
        }

        product({y, nullptr, 0, at(layout.C), N, 1, S, n, P, p.d_state, false});
        product({y, from_start, 1, masked, CHUNK, 1, u, n, P, n, true});
        if (p.is_mixer()) {
            for (int t = 0; t < n; ++t) {
                const float * z =
                    static_cast<const float *>(p.z.data) + seq.offset(p.z, chunk.start + t) + head * p.head_dim;
                for (int i = 0; i < p.head_dim; ++i) {
                    y[t * P + i] = (y[t * P + i] + p.D[head] * x[t * P + i]) * silu(z[i]);
                }
            }
        }
        write_rows(p.y, seq, chunk, head * p.head_dim, p.head_dim, y, P);

        for (int t = 0; t < n; ++t) {
            for (int i = t * P; i < (t + 1) * P; ++i) {
                u[i] *= from_token[t];
            }
        }
        const float decay = float(std::exp(log_decay));
        product({S, &decay, 0, at(layout.B), 1, N, u, p.d_state, P, n, false});
    }

    const ScanProblem & p;
    const Layout layout;
    char * const scratch;
};

[[gnu::flatten]] void run_baseline(const ScanProblem & problem, char * scratch, int64_t begin, int64_t end) {
    Worker<4, 3>(problem, scratch).run(begin, end);
}

#ifdef __x86_64__
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(const ScanProblem & problem, char * scratch, int64_t begin,
                                                        int64_t end) {
    Worker<8, 3>(problem, scratch).run(begin, end);
}

[[gnu::flatten, gnu::target("avx512f,fma")]] void run_avx512(const ScanProblem & problem, char * scratch, int64_t begin,
                                                             int64_t end) {
    Worker<16, 5>(problem, scratch).run(begin, end);
}
#endif

auto kernel() {
#ifdef __x86_64__
    if (cpu_vectors() != "baseline") {
        return cpu_vectors() == "avx512" ? run_avx512 : run_avx2;
    }
#endif
    return run_baseline;
}

void zero_padding(const ScanProblem & p, int thread, int n_thread) {
    const int64_t bytes = type_size(p.y.type);
    for (int token = thread; p.cu_seqlens && token < p.n_token; token += n_thread) {
        if (p.is_padding(token)) {
            std::memset(static_cast<char *>(p.y.data) + token * p.y.stride_token * bytes, 0,
                        p.n_head * p.head_dim * bytes);
        }
    }
}

} // namespace

void scan(const ScanProblem & problem, void * scratch, int thread, int n_thread) {
    zero_padding(problem, thread, n_thread);
    const int64_t n_pair = int64_t(problem.n_seq) * problem.n_head;
    const int64_t begin = n_pair * thread / n_thread, end = n_pair * (thread + 1) / n_thread;
    if (begin < end) {
        [[maybe_unused]] const FlushSubnormals mode;
        char * const own = align_scratch(scratch) + history_bytes(problem) + thread * Layout(problem).bytes;
        kernel()(with_staged_history(problem, align_scratch(scratch)), own, begin, end);
    }
}

void start_mixer(const ScanProblem & problem, void * scratch, int thread, int n_thread) {
    const int64_t n = problem.n_channel();
    for (int seq = 0; seq < problem.n_seq; ++seq) {
        for (int64_t channel = n * thread / n_thread; channel < n * (thread + 1) / n_thread; ++channel) {
            stage_history(problem, seq, int(channel), reinterpret_cast<float *>(align_scratch(scratch)));
        }
    }
}

} // namespace ssd::cpu
