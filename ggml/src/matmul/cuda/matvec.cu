// out = epilogue(prologue(activations) weights^T) in one launch, dense or grouped. Each token reads the weights by
// itself. A launch may have several products, its *parts*.
//
// A block has a run of whole rows, which are adjacent in memory. One producer warp brings them through a ring, and
// starts before the launch before this one has ended. The consumers round the token. Each of their threads keeps one
// slice of it in registers, and multiplies the same columns of each row by that, in integers. Sums have a fixed order.
// A paired product's rows are the gate's and up's in turn.
//
// A launch lasts a few microseconds and runs most of its code once. While weights stream, an instruction that is not in
// the SM's caches is slow to come. So there is one kernel for all forms, and its loops stay rolled:
// with a second kernel for launches of one part, a token of Qwen 35B took 11% longer on an H100.

#include "arch/stage_ring.cuh"
#include "matmul/cuda/choice.cuh"
#include "matmul/cuda/matvec_engines.cuh"
#include "matmul/cuda/prologue.cuh"
#include "matmul/cuda/routing.cuh"

namespace ssd::matmul::matvec {
namespace {

// With more registers a thread, an SM could not hold two blocks of 17 warps. Older toolkits cannot say so.
#if CUDART_VERSION >= 12040 && defined(__CUDACC__)
#define SSD_REGISTER_LIMIT __maxnreg__(56)
#else
#define SSD_REGISTER_LIMIT __launch_bounds__(MOST_WARPS * WARP)
#endif

// For a dividend under 2^20, in a quarter of a division's instructions.
SSD_DEVICE int quotient(int dividend, int divisor) {
    return int((float(dividend) + 0.5f) * ptx::reciprocal(float(divisor)));
}

SSD_DEVICE Quad quad_or_zeros(const float * from, bool wanted) {
    const float4 v = ptx::load_quad(from, wanted);
    return {{v.x, v.y, v.z, v.w}};
}

// What the producer finds out for the consumers.
struct Notes {
    struct alignas(8) Segment {
        float factor;
        int is_void;
    } segments[WARP];

    // A row's result is its sum times this factor, and its addend.
    float * out;
    float factor;
};

static_assert(sizeof(Notes) == NOTE_BYTES);

// The block's named barriers. At each, either the producer or the consumers only arrive.
enum Meeting { TOKEN_IS_ROUNDED = 1, TOKEN_IS_READ, ROWS_ARE_MULTIPLIED };

// What the warps of a block have in common.
struct Block {
    using Barriers = StageRing<0>;

    SSD_DEVICE Block(const Job<Layout> & job, unsigned block)
        : job(job), l(job.layout), a(job.activations), row_bytes(int(job.weights.row_bytes)), pairs(job.is_paired()) {
        const Shares rows = Shares::of(job.weights.n_row, l.n_block);
        output = block / l.n_block;
        const int number = block - output * l.n_block;
        first_row = rows.first(number);
        n_row = rows.count(number) << pairs;
    }

    template <class T> SSD_DEVICE T * shared(int offset) const {
        return reinterpret_cast<T *>(dynamic_shared() + offset);
    }
    SSD_DEVICE Barriers barriers() const { return {nullptr, l.n_stage, shared<char>(l.barriers)}; }
    SSD_DEVICE Notes & notes() const { return *shared<Notes>(l.barriers + 16 * MOST_STAGES); }
    SSD_DEVICE void wait(Meeting meeting) const { ptx::named_wait(meeting, (l.n_warp + 1) * WARP); }
    SSD_DEVICE void arrive(Meeting meeting) const { ptx::named_arrive(meeting, (l.n_warp + 1) * WARP); }

    SSD_DEVICE int assignment(int segment) const { return output * l.n_segment + segment; }
    SSD_DEVICE bool has_grouped_norm() const { return a.prologue == Prologue::NORM && a.norm_length < a.n_column; }

    // Of the norm that begins with that NORM_SEGMENT, for LANES lanes. Unlike inverse_rms(), it has no slow division.
    template <int LANES> SSD_DEVICE float norm_factor(int first) const {
        float sum = 0;
#pragma unroll 1
        for (int i = lane() % LANES; i * NORM_SEGMENT < a.norm_length; i += LANES) {
            sum += shared<float>(l.squares)[first + i];
        }
        return rsqrtf(fmaf(lanes_sum<LANES>(sum), ptx::reciprocal(float(a.norm_length)), a.epsilon));
    }

    const Job<Layout> & job;
    const Layout & l;
    const Activations & a;
    int row_bytes, pairs, output, first_row, n_row;
};

// Lane i has segment i's rows, or the gate's and up's, and issues their TMA copy. With no TMA, the whole warp copies
// each in turn. It also reads all that the epilogue needs, for which the consumers have no registers.
class Producer : Block {
  public:
    SSD_DEVICE explicit Producer(const Block & block) : Block(block) {}

    SSD_DEVICE void run() const {
        if (lane() < l.n_stage) {
            Barriers(nullptr, 1, shared<char>(l.barriers + 16 * lane())).init(WARP, l.n_warp);
            ptx::proxy_fence_shared();
        }
        __syncwarp();
        const uintptr_t matrix =
            computed_here(uintptr_t(job.weights.data) + first_row * job.weights.row_bytes +
                          (pairs && lane() ? uintptr_t(job.up_weights) - uintptr_t(job.weights.data) : 0));
        const int n_early = computed_here(lesser(l.n_early, quotient(n_row - 1, l.stage_rows) + 1));
        const Expert expert = find_expert();
        const char * const rows = reinterpret_cast<const char *>(matrix) + expert.id * job.weights.expert_bytes;
        notes().segments[lane()] = {expert.weight * (l.n_segment > 1 ? scale_of(expert) : 1), expert.is_void};
        arrive(TOKEN_IS_ROUNDED);

        Barriers ring = barriers();
#pragma unroll 1
        for (int stage = 0;; ++stage, ring.advance()) {
            const int first = stage * l.stage_rows;
            if (stage == n_early) {
                prepare_epilogue(expert);
            }
            if (first >= n_row) {
                break;
            }
            if (stage >= n_early) {
                ring.await_empty();
                ptx::proxy_fence_shared();
            }
            fetch(ring, rows + (first >> pairs) * row_bytes, lesser(l.stage_rows, n_row - first));
        }
        arrive(ROWS_ARE_MULTIPLIED);
        if (!l.has_tma) {
            finish_copies();
        }
    }

  private:
    // From logits every block chooses for itself, which takes less time than a launch.
    SSD_DEVICE Expert find_expert() const {
        const Routing & r = job.routing;
        const int own = assignment(lesser(lane(), l.n_segment - 1));
        if (!r.logits) {
            if (job.snapshot.is_due) {
                ptx::await_previous_launch();
                if (first_row == 0 && lane() == 0) {
                    take_snapshot(job, output);
                    __threadfence();
                }
                __syncwarp();
                ptx::release_next_launch();
            }
            return Expert(job, own);
        }
        if (r.choice.choice_bias && LANE_EXPERTS * lane() < r.n_expert) {
            ptx::prefetch(r.choice.choice_bias + LANE_EXPERTS * lane());
        }
        const int token = computed_here(quotient(own, r.n_used)), slot = own - token * r.n_used;
        if (job.snapshot.is_due) {
            ptx::await_previous_launch();
            ptx::release_next_launch();
        }
        const bool weighs = job.epilogue.is_summed;
        const Ranked ranked = best_experts(r, token, weighs ? r.n_used : slot + 1, weighs);
        Expert expert(__shfl_sync(ALL_LANES, ranked.id, slot));
        if (weighs) {
            float * const scores = reinterpret_cast<float *>(notes().segments);
            scores[lane()] = ranked.score;
            __syncwarp();
            expert.weight = __shfl_sync(ALL_LANES, weight_of(r.choice, ranked.score, scores, r.n_used), slot);
        }
        return expert;
    }

    // That of experts is a constant, but the launch before may write a dense product's.
    SSD_DEVICE float scale_of(const Expert & expert) const {
        return job.epilogue.scales ? job.epilogue.scales[expert.id] : 1;
    }

    // A stage keeps its rows' place within 16 bytes.
    SSD_DEVICE void fetch(const Barriers & ring, const char * first, int count) const {
        const int within = uintptr_t(first) % 16, bytes = (within + (count >> pairs) * row_bytes + 15) & ~15;
        const int n_copy = l.n_segment << pairs, pitch = l.segment_bytes >> pairs;
        const uint32_t stage = ptx::shared_address(dynamic_shared()) + ring.number() * n_copy * pitch;
        if (l.has_tma) {
            if (lane() < n_copy) {
                ptx::stream_bulk(stage + lane() * pitch, first - within, bytes, ring.full());
            }
            return ptx::barrier_arrive(ring.full());
        }
#pragma unroll 1
        for (int copy = 0; copy < n_copy; ++copy) {
            const auto from = reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, uintptr_t(first - within), copy));
            const int end = __shfl_sync(ALL_LANES, bytes, copy);
#pragma unroll 4
            for (int at = 16 * lane(); at < end; at += 16 * WARP) {
                ptx::copy_async(stage + copy * pitch + at, from + at);
            }
        }
        ptx::arrive_after_copies(ring.full());
    }

    SSD_DEVICE void prepare_epilogue(const Expert & expert) const {
        const Epilogue & e = job.epilogue;
        const int64_t at = int64_t(output) * job.weights.n_row + first_row;
        ptx::await_previous_launch();
        float factor = e.factor * gate_of_token(a, output) * (l.n_segment > 1 ? 1 : scale_of(expert));
#pragma unroll 1
        for (int row = lane(); row - lane() < n_row; row += WARP) {
            const bool exists = row < n_row;
            float sum = exists && e.residual ? e.residual[at + row] : 0;
            const float second = exists && e.second_residual ? e.second_residual[at + row] : 0;
#pragma unroll 1
            for (int segment = 0; e.biases && segment < l.n_segment; ++segment) {
                const int id = __shfl_sync(ALL_LANES, expert.is_void ? -1 : expert.id, segment);
                const float weight = __shfl_sync(ALL_LANES, expert.weight, segment);
                sum += exists && id >= 0 ? weight * e.biases[id * e.bias_stride + first_row + row] : 0;
            }
            if (exists) {
                shared<float>(l.addends)[row] = fmaf(sum, e.factor, second);
            }
        }
        wait(TOKEN_IS_READ);
        factor *= a.prologue == Prologue::NORM && !has_grouped_norm() ? norm_factor<WARP>(0) : 1;
        if (lane() == 0) {
            notes().out = e.out + at;
            notes().factor = factor;
        }
    }
};

// A thread that has no slice or no rows stands in for the last that has.
class Consumer : Block {
  public:
    SSD_DEVICE explicit Consumer(const Block & block) : Block(block) {
        const int line = quotient(threadIdx.x, l.row_threads), parallel_row = quotient(line, l.n_segment);
        const int segment = line - parallel_row * l.n_segment, within = threadIdx.x - line * l.row_threads;
        const int row = lesser(parallel_row, l.parallel_rows - 1) * PASS_ROWS, kept = row + keeps_second();
        place = computed_here(segment << 16 | within);
        first_bytes = computed_here(segment * l.segment_bytes + (row >> pairs) * row_bytes);
        const int first_partial = kept * l.partial_pitch + (segment * l.row_threads + within) / unsigned(TEAM_LANES);
        const int n_stored = lane() % 4 == 0 && parallel_row < l.parallel_rows ? greater(n_row - kept, 0) : 0;
        stores = computed_here(n_stored << 16 | first_partial);
    }

    SSD_DEVICE void run() const {
        if (threadIdx.x < n_row) { // a row's last quad may lack some teams
            Quad{}.store(partials(threadIdx.x) + ((l.row_teams() - 1) & ~3));
        }
        prefetch_norm(a);
        const int64_t source = computed_here(quotient(assignment(0), job.sharing));
        const int count = computed_here(n_row);
        ptx::await_previous_launch();
        if (job.routing.logits) {
            ptx::release_next_launch();
        }
        encode(a.data + source * a.stride, a.factor + source * a.factor_stride);
        wait(TOKEN_IS_ROUNDED);
        ptx::release_next_launch(); // only now, if it took the snapshot

        const int within = place & 0xffff, n_slice = unsigned(a.n_column) / QUARTER,
                  slice = lesser(within, n_slice - 1);
        const Notes::Segment own = notes().segments[place >> 16];
        if (l.is_exact) {
            multiply(Fma(shared<float>(l.slices), job.weights, within, l.row_threads, own.factor), own, count);
        } else {
            float factor = slice < within ? 0 : own.factor;
            if (has_grouped_norm()) {
                factor *=
                    norm_factor<4>(quotient(slice * QUARTER, a.norm_length) * (a.norm_length / unsigned(NORM_SEGMENT)));
            }
            const Slice * const slices = shared<Slice>(l.slices) + (place >> 16) * n_slice;
            with_quantized_format(job.weights.type, [&](auto format) {
                multiply(Dp2a<decltype(format)>(slices, slice, factor, job.weights.codebook), own, count);
            });
        }
        wait(ROWS_ARE_MULTIPLIED);
        if (warp() * WARP < count) {
            finish(count);
        }
    }

  private:
    SSD_DEVICE static bool keeps_second() { return lane() & 4; }
    SSD_DEVICE float * partials(int row) const { return shared<float>(l.partials) + row * l.partial_pitch; }

    // Rounds the segments' rows of activations, which are adjacent. A lane loads four times eight values at once, or
    // twice eight and their factors.
    SSD_DEVICE void encode(const float * data, const float * factors) const {
        const int n_value = l.n_segment * a.n_column, stride = 8 * l.n_warp * WARP;
        const bool has_factors = a.prologue == Prologue::NORM || a.prologue >= Prologue::SWIGLU;
        const int later = has_factors ? 0 : 2 * stride;
        const float * const others = has_factors ? factors : data + later;
#pragma unroll 1
        for (int column = 8 * threadIdx.x; column - 8 * lane() < n_value;) {
            Quad queue[4][2];
            SSD_UNROLL
            for (int i = 0; i < 8; ++i) {
                const int at = column + i / 2 % 2 * stride;
                queue[i / 2][i % 2] =
                    quad_or_zeros((i < 4 ? data : others) + at + i % 2 * 4, at + (i < 4 ? 0 : later) < n_value);
            }
            const int end = lesser(column + 2 * stride + later, n_value + 8 * lane());
#pragma unroll 1
            while (true) {
                encode(queue[0], queue[2], column, column < n_value);
                if ((column += stride) >= end) {
                    break;
                }
                SSD_UNROLL
                for (int i = 0; i < 6; ++i) {
                    queue[i / 2][i % 2] = queue[i / 2 + 1][i % 2];
                }
            }
        }
    }

    // Applies the function first. Of a norm it leaves the squares of each NORM_SEGMENT.
    SSD_DEVICE void encode(Quad (&x)[2], const Quad (&factors)[2], unsigned column, bool exists) const {
        with_prologue(a, [&](auto function) {
            if constexpr (decltype(function)::IS_NORM) {
                const float sum = lanes_sum<NORM_SEGMENT / 8>(add_squares(0, x[0]) + add_squares(0, x[1]));
                if (exists && column % NORM_SEGMENT == 0) {
                    shared<float>(l.squares)[column / NORM_SEGMENT] = sum;
                }
            }
            x[0] = function(x[0], factors[0]);
            x[1] = function(x[1], factors[1]);
        });
        if (!l.is_exact) {
            round_slice(x, shared<Slice>(l.slices) + column / QUARTER, exists);
        } else if (exists) {
            x[0].store(shared<float>(l.slices) + column);
            x[1].store(shared<float>(l.slices) + column + 4);
        }
    }

    // Leaves each team's sum for each row in the partials. Rows past the block's last are stale bytes, and are dropped.
    template <class Engine> SSD_DEVICE void multiply(const Engine & token, Notes::Segment own, int count) const {
        if (l.n_early < l.n_stage) { // a stage lies over the slices
            ptx::proxy_fence_shared();
        }
        arrive(TOKEN_IS_READ);
        const int pass_rows = PASS_ROWS * l.parallel_rows, second = pairs ? l.segment_bytes >> 1 : row_bytes;
        // Experts are a multiple of 16 bytes apart, and so are a gate and its up.
        const unsigned address = unsigned(uintptr_t(job.weights.data)) + unsigned(first_row) * row_bytes;
        const char * row = shared<char>(first_bytes);
        float * partial = partials(0) + (stores & 0xffff);
        Barriers ring = barriers();
#pragma unroll 1
        for (int first = 0, reached = 0; first < count;) {
            const int start =
                ring.number() * l.n_segment * l.segment_bytes + (address + (first >> pairs) * row_bytes) % 16;
            row += start - reached;
            reached = start + (l.stage_rows >> pairs) * row_bytes;
            const int end = lesser(first + l.stage_rows, count);
            ring.await_full();
#pragma unroll 1
            do {
                const float x = token.dot(row), y = token.dot(row + second);
                const float kept = keeps_second() ? y : x, given = keeps_second() ? x : y;
                const float sum = row_sum(kept + __shfl_xor_sync(ALL_LANES, given, 4));
                if (first < stores >> 16) {
                    *partial = own.is_void ? 0 : sum;
                }
                row += (pass_rows >> pairs) * row_bytes;
                partial += pass_rows * l.partial_pitch;
            } while ((first += pass_rows) < end);
            // The shuffles have used every load, so none is in flight, and the proxy fence can be the producer's.
            ring.release<1>();
        }
    }

    // A thread has one row.
    SSD_DEVICE void finish(int count) const {
        const int row = lesser<int>(threadIdx.x, count - 1);
        const float addend = shared<float>(l.addends)[row], factor = notes().factor;
        float * const out = notes().out;
        Quad sums{};
#pragma unroll 1
        for (int team = 0; team < l.row_teams(); team += 4) {
            const Quad v = Quad::at(partials(row) + team);
            sums = make_quad([&](int j) { return sums[j] + v[j]; });
        }
        float value = fmaf((sums[0] + sums[1]) + (sums[2] + sums[3]), factor, addend);
        if (pairs) {
            const Glu & glu = job.epilogue.glu;
            value = of_gate(glu, value) * of_up(glu, __shfl_xor_sync(ALL_LANES, value, 1));
        }
        if (threadIdx.x < count && (row & pairs) == 0) {
            out[row >> pairs] = value;
        }
    }

    // Two of these have a number in each half, as there are no more registers.
    int place;       // the segment, and the thread's number within a row
    int stores;      // the row from which on it stores no sums of a pass, and its first partial
    int first_bytes; // of its first row, in a stage
};

__global__ void SSD_REGISTER_LIMIT matvec_kernel(const __grid_constant__ Parts<Layout> parts) {
    if (HAS_ASYNC_COPIES) {
        const int part = parts.part_of(blockIdx.x);
        const Job<Layout> & job = parts.jobs[part];
        if (!job.snapshot.is_due) {
            ptx::release_next_launch();
        }
        const Block block(job, blockIdx.x - parts.first_blocks[part]);
        if (block.output >= job.layout.n_output) {
            ptx::await_previous_launch();
        } else if (warp() < job.layout.n_warp) {
            Consumer(block).run();
        } else if (warp() == job.layout.n_warp) { // another part may have more
            Producer(block).run();
        }
    }
}

void launch(const Jobs<Layout> & jobs) {
    Parts<Layout> parts;
    int n_warp = 0, shared_bytes = 0;
    for (const Job<Layout> & job : jobs) {
        parts.add(job, job.layout.all_blocks());
        n_warp = greater(n_warp, job.layout.n_warp + 1);
        shared_bytes = greater(shared_bytes, job.layout.shared_bytes);
    }
    jobs[0].grid(parts.n_block, n_warp * WARP, shared_bytes).run(matvec_kernel, parts);
}

} // namespace
} // namespace ssd::matmul::matvec

// A product whose sum needs a launch of its own is alone.
void ssd::matmul::run(Jobs<matvec::Layout> jobs, bool) {
    Launch sum = jobs[0];
    sum.link = {sum.link.dependent_launch, 0, 0};
    const bool sums_apart = sum.epilogue.is_summed && jobs[0].layout.n_segment == 1;
    if (Epilogue & e = jobs[0].epilogue; sums_apart) {
        e.out = e.raw;
        e.residual = e.second_residual = nullptr;
        e.factor = 1;
    }
    for (Job<matvec::Layout> & job : jobs) {
        if (!job.snapshot.is_due && !job.routing.logits) {
            job.read_snapshot();
        }
    }
    matvec::launch(jobs);
    if (sums_apart) {
        add_up_experts(sum, nullptr);
    }
}
