// out = epilogue(prologue(activations) weights^T) in one launch, dense or grouped. Each token reads the weights by
// itself.
//
// A block has a run of whole rows, which are adjacent in memory. One producer warp brings them through a ring, and
// starts before the launch before this one has ended. The consumers round the token. Each of their threads keeps one
// slice of it in registers, and multiplies the same columns of each row by that, in integers. Sums have a fixed order.
//
// A second kernel has the same blocks for several products at once, its *parts*. Only it has exact weights, the tokens'
// gates and the choice from logits, so that the first pays nothing for them.

#include "arch/stage_ring.cuh"
#include "matmul/cuda/choice.cuh"
#include "matmul/cuda/engines.cuh"
#include "matmul/cuda/prologue.cuh"
#include "matmul/cuda/routing.cuh"

namespace ssd::matmul::matvec {
namespace {

// What the warps of a block have in common.
struct Block {
    using Barriers = StageRing<0>;

    SSD_DEVICE Block(const Job<Layout> & job, unsigned block)
        : job(job), l(job.layout), row_bytes(int(job.weights.row_bytes)) {
        const int least = job.weights.n_row / l.n_block, n_longer = job.weights.n_row % l.n_block;
        const int number = block % l.n_block;
        output = block / l.n_block;
        first_row = number * least + lesser(number, n_longer);
        n_row = least + (number < n_longer);
    }

    SSD_DEVICE Barriers barriers() const { return {nullptr, l.n_stage, dynamic_shared() + l.barriers + 16}; }
    SSD_DEVICE uint32_t token_is_read() const { return ptx::shared_address(dynamic_shared()) + l.barriers; }
    SSD_DEVICE uint32_t expert_is_chosen() const { return token_is_read() + 8; }
    SSD_DEVICE int & chosen_expert() const {
        return *reinterpret_cast<int *>(dynamic_shared() + l.barriers + 16 * (MOST_STAGES + 1));
    }
    SSD_DEVICE int assignment(int segment) const { return output * l.n_segment + segment; }

    SSD_DEVICE const char * rows_of(const Expert & expert) const {
        return job.weights.data + expert.id * job.weights.expert_bytes + first_row * job.weights.row_bytes;
    }

    // A stage keeps its rows' place within 16 bytes.
    SSD_DEVICE char * staged(int stage, int segment) const {
        return dynamic_shared() + (stage * l.n_segment + segment) * l.segment_bytes;
    }

    const Job<Layout> & job;
    const Layout & l;
    int row_bytes, output, first_row, n_row;
};

// Lane i issues the TMA copy of segment i's rows. With no TMA, the whole warp copies each in turn.
class Producer : Block {
  public:
    SSD_DEVICE explicit Producer(const Block & block) : Block(block) {}

    SSD_DEVICE void run() const { stream(Expert(job, assignment(lesser(lane(), l.n_segment - 1)))); }

    // Every block chooses for itself, which takes less time than a launch. A block past the outputs has a token, whose
    // whole choice it leaves for the next launch.
    SSD_DEVICE void choose_and_run(int block) const {
        const Routing & r = job.routing;
        const bool is_chooser = output >= l.n_output;
        const int token = is_chooser ? block - l.n_block * l.n_output : output / r.n_used;
        const int slot = is_chooser ? r.n_used - 1 : output % r.n_used;
        const int own = best_experts(r, token, slot + 1);
        if (is_chooser) {
            return write_snapshot(token, own);
        }
        const int id = __shfl_sync(ALL_LANES, own, slot);
        if (lane() == 0) {
            chosen_expert() = id;
            ptx::barrier_arrive(expert_is_chosen());
        }
        stream(Expert(id));
    }

  private:
    SSD_DEVICE void write_snapshot(int token, int id) const {
        const Routing & r = job.routing;
        const float * const logits = r.logits + token * r.n_expert;
        float * const chosen = reinterpret_cast<float *>(dynamic_shared());
        const float score = chosen[lane()] = score_of(r.choice, logits[id], logits, r.n_expert);
        __syncwarp();
        const float weight = weight_of(r.choice, score, chosen, r.n_used);
        if (lane() < r.n_used) {
            job.snapshot.ids[token * r.n_used + lane()] = id;
            job.snapshot.weights[token * r.n_used + lane()] = weight;
        }
        __threadfence();
    }

    SSD_DEVICE void stream(const Expert & expert) const {
        const char * const rows = rows_of(expert);
        Barriers ring = barriers();
        int first = 0;
        const auto fetch_until = [&](int end) {
#pragma unroll 1
            for (; first < end; first += l.stage_rows, ring.advance()) {
                const char * const start = rows + first * row_bytes;
                const int within = uintptr_t(start) % 16;
                ring.await_empty();
                ptx::proxy_fence_shared();
                fetch(ring, start - within, (within + lesser(l.stage_rows, n_row - first) * row_bytes + 15) & ~15);
            }
        };
        fetch_until(lesser(l.n_early * l.stage_rows, n_row));
        ptx::barrier_wait(token_is_read(), 0);
        ptx::release_next_launch();
        fetch_until(n_row);
        if (!l.has_tma) {
            finish_copies();
        }
    }

    SSD_DEVICE void fetch(const Barriers & ring, const char * from, int bytes) const {
        if (l.has_tma) {
            if (lane() < l.n_segment) {
                ptx::stream_bulk(ptx::shared_address(staged(ring.number(), lane())), from, bytes, ring.full());
            }
            return ptx::barrier_arrive(ring.full());
        }
        for (int segment = 0; segment < l.n_segment; ++segment) {
            const uint32_t to = ptx::shared_address(staged(ring.number(), segment));
            const auto source = reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, uintptr_t(from), segment));
            for (int at = 16 * lane(), end = __shfl_sync(ALL_LANES, bytes, segment); at < end; at += 16 * WARP) {
                ptx::copy_async(to + at, source + at);
            }
        }
        ptx::arrive_after_copies(ring.full());
    }
};

// A thread that has no slice or no rows stands in for the last that has.
template <bool IS_PART> class Consumer : Block {
  public:
    SSD_DEVICE explicit Consumer(const Block & block) : Block(block), a(job.activations) {
        const int line = threadIdx.x / l.row_threads;
        segment = line % l.n_segment;
        parallel_row = line / l.n_segment;
        within = threadIdx.x % l.row_threads;
        slice = lesser(within, a.n_column / QUARTER - 1);
    }

    SSD_DEVICE void run() const {
        const Epilogue & e = job.epilogue;
        const int64_t source = assignment(0) / job.sharing;
        const float *const data = a.data + source * a.stride, *const factors = a.factor + source * a.factor_stride;
        // A thread finishes one row.
        const bool finishes = threadIdx.x < n_row;
        const int64_t at = int64_t(output) * job.weights.n_row + first_row + threadIdx.x;
        for (int team = l.row_teams(); finishes && team < l.partial_pitch; ++team) {
            partials(threadIdx.x)[team] = 0;
        }
        prefetch_norm(a);
        const bool chooses = IS_PART && job.routing.logits;
        Expert expert = chooses ? Expert(0) : Expert(job, assignment(segment));
        if (finishes && e.biases && !chooses) {
            bias() = sum_of_biases();
        }
        ptx::await_previous_launch();

        with_prologue(a, [&](auto function) { encode(function, data, factors); });
        const float residual = finishes && e.residual ? e.residual[at] : 0;
        const float second_residual = finishes && e.second_residual ? e.second_residual[at] : 0;
        if (chooses) {
            ptx::barrier_wait(expert_is_chosen(), 0);
            expert = Expert(chosen_expert());
            if (finishes && e.biases) {
                bias() = bias_of(expert);
            }
        }
        const float factor =
            expert.weight * (e.scales ? e.scales[expert.id] : 1) * (IS_PART ? gate_of_token(a, output) : 1);
        if (job.snapshot.is_due && !chooses && first_row == 0 && threadIdx.x == 0) {
            take_snapshot(job, output);
            __threadfence();
        }
        sync();
        ptx::release_next_launch(); // only now, if it took the snapshot
        const auto whole_factor = [&] { return factor * (a.prologue == Prologue::NORM ? norm_factor() : 1); };
        if (is_exact()) {
            const Fma token(exact_values(), job.weights, l.row_threads, whole_factor());
            ptx::barrier_arrive(token_is_read());
            multiply<void>(token, within, 0, false);
        } else {
            Dp2a token(slices()[segment * (a.n_column / QUARTER) + slice]);
            token.multiply(whole_factor());
            if (l.n_early < l.n_stage) { // a stage lies over the slices
                ptx::proxy_fence_shared();
            }
            ptx::barrier_arrive(token_is_read()); // racecheck follows only a reader's own arrival

            with_device_format<&WeightFormat::is_quantized>(job.weights.type, [&](auto format) {
                multiply<decltype(format)>(token, slice, uint32_t(uintptr_t(rows_of(expert))),
                                           slice < within || expert.is_void);
            });
        }
        sync();
        if (finishes) {
            e.out[at] = fmaf(sum_of_row() + (e.biases ? bias() : 0) + residual, e.factor, second_residual);
        }
    }

  private:
    SSD_DEVICE void sync() const { ptx::named_wait(1, l.n_warp * WARP); }
    SSD_DEVICE float * partials(int row) const {
        return reinterpret_cast<float *>(dynamic_shared() + l.partials) + row * l.partial_pitch;
    }

    SSD_DEVICE float & bias() const { return reinterpret_cast<float *>(dynamic_shared() + l.biases)[threadIdx.x]; }
    SSD_DEVICE bool is_exact() const { return IS_PART && l.is_exact; }
    SSD_DEVICE float * exact_values() const { return reinterpret_cast<float *>(dynamic_shared() + l.slices); }
    SSD_DEVICE Slice * slices() const { return reinterpret_cast<Slice *>(dynamic_shared() + l.slices); }
    SSD_DEVICE float * squares() const { return reinterpret_cast<float *>(dynamic_shared() + l.squares); }

    // Rounds the segments' rows of activations, which are adjacent, once it has applied the function. A lane has eight
    // values at a time. Of a norm it leaves the squares of each NORM_SEGMENT.
    template <class Function>
    SSD_DEVICE void encode(Function function, const float * data, const float * factors) const {
        constexpr int BATCH = Function::HAS_FACTOR ? 2 : 4;
        const int n_value = l.n_segment * a.n_column, stride = 8 * l.n_warp * WARP;
#pragma unroll 1
        for (int first = 8 * threadIdx.x; first - 8 * lane() < n_value; first += BATCH * stride) {
            Quad values[BATCH][2] = {}, weights[BATCH][2] = {};
            SSD_UNROLL
            for (int i = 0; i < 2 * BATCH; ++i) {
                if (const int column = first + i / 2 * stride; column < n_value) {
                    values[i / 2][i % 2] = Quad::at(data + column + i % 2 * 4);
                    weights[i / 2][i % 2] = Function::HAS_FACTOR ? Quad::at(factors + column + i % 2 * 4) : Quad{};
                }
            }
            SSD_UNROLL
            for (int i = 0; i < BATCH; ++i) {
                if (const int column = first + i * stride; i == 0 || column - 8 * lane() < n_value) {
                    float sum = add_squares(add_squares(0, values[i][0]), values[i][1]);
                    SSD_UNROLL
                    for (int distance = 1; Function::IS_NORM && distance < NORM_SEGMENT / 8; distance *= 2) {
                        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
                    }
                    const Quad x[2] = {function(values[i][0], weights[i][0]), function(values[i][1], weights[i][1])};
                    if (!is_exact()) {
                        round_slice(x, slices() + column / QUARTER, column < n_value);
                    } else if (column < n_value) {
                        x[0].store(exact_values() + column);
                        x[1].store(exact_values() + column + 4);
                    }
                    if (Function::IS_NORM && column % NORM_SEGMENT == 0 && column < n_value) {
                        squares()[column / NORM_SEGMENT] = sum;
                    }
                }
            }
        }
    }

    // For four lanes whose slices share a NORM_SEGMENT. Unlike inverse_rms(), it has no slow division.
    SSD_DEVICE float norm_factor() const {
        const int n_segment = ceil_div(a.norm_length, NORM_SEGMENT);
        const float * const own =
            squares() + (a.norm_length < a.n_column ? slice * QUARTER / a.norm_length * n_segment : 0);
        float sum = 0;
#pragma unroll 4
        for (int i = lane() % 4; i < n_segment; i += 4) {
            sum += own[i];
        }
        return rsqrtf(fmaf(row_sum(sum), ptx::reciprocal(float(a.norm_length)), a.epsilon));
    }

    // Leaves each team's sum for each row in the partials. Rows past the block's last are stale bytes, and are dropped.
    template <class Format, class Engine>
    SSD_DEVICE void multiply(const Engine & token, int place, uint32_t address, bool is_void) const {
        const int own = lesser(parallel_row, l.parallel_rows - 1) * PASS_ROWS, pass_rows = PASS_ROWS * l.parallel_rows;
        const bool keeps_second = lane() & 4, stores = lane() % 4 == 0 && parallel_row < l.parallel_rows;
        float * partial = partials(own + keeps_second) + (segment * l.row_threads + within) / TEAM_LANES;
        const int n_stored = stores ? n_row - own - keeps_second : 0;

        Barriers ring = barriers();
        for (int first = 0; first < n_row;) {
            const char * row = staged(ring.number(), segment) + (address + first * row_bytes) % 16 + own * row_bytes;
            ring.await_full();
#pragma unroll 1
            for (const int end = lesser(first + l.stage_rows, n_row); first < end; first += pass_rows) {
                const float x = token.template dot<Format>(row, place, job.weights.codebook);
                const float y = token.template dot<Format>(row + row_bytes, place, job.weights.codebook);
                const float kept = keeps_second ? y : x, given = keeps_second ? x : y;
                const float sum = row_sum((is_void ? 0 : kept) + __shfl_xor_sync(ALL_LANES, is_void ? 0 : given, 4));
                if (first < n_stored) {
                    *partial = sum;
                }
                row += pass_rows * row_bytes;
                partial += pass_rows * l.partial_pitch;
            }
            // The shuffles have used every load, so none is in flight, and the proxy fence can be the producer's.
            ring.release<1>();
        }
    }

    SSD_DEVICE float sum_of_row() const {
        Quad sums{};
#pragma unroll 4
        for (int team = 0; team < l.row_teams(); team += 4) {
            const Quad v = Quad::at(partials(threadIdx.x) + team);
            sums = {{sums[0] + v[0], sums[1] + v[1], sums[2] + v[2], sums[3] + v[3]}};
        }
        return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }

    // These are for the row that the thread finishes.
    SSD_DEVICE float bias_of(const Expert & expert) const {
        const Epilogue & e = job.epilogue;
        return expert.is_void ? 0 : expert.weight * e.biases[expert.id * e.bias_stride + first_row + threadIdx.x];
    }

    SSD_DEVICE float sum_of_biases() const {
        float sum = 0;
#pragma unroll 1
        for (int each = 0; each < l.n_segment; ++each) {
            sum += bias_of(Expert(job, assignment(each)));
        }
        return sum;
    }

    const Activations & a;
    int segment, parallel_row, within, slice;
};

template <bool IS_PART> SSD_DEVICE void run_block(const Job<Layout> & job, int number) {
    const Layout & l = job.layout;
    const Block block(job, number);
    const bool chooses = IS_PART && job.routing.logits;
    if (threadIdx.x == 0) {
        block.barriers().init(WARP, l.n_warp);
        ptx::barrier_init(block.token_is_read(), l.n_warp * WARP);
        if (chooses) {
            ptx::barrier_init(block.expert_is_chosen(), 1);
        }
        ptx::proxy_fence_shared();
    }
    if (const int expert = 8 * threadIdx.x;
        chooses && job.routing.choice.choice_bias && expert < job.routing.n_expert) {
        ptx::prefetch(job.routing.choice.choice_bias + expert);
    }
    __syncthreads();
    job.snapshot.is_due ? ptx::await_previous_launch() : ptx::release_next_launch();
    if (chooses && warp() == l.n_warp && number < l.all_blocks()) {
        return Producer(block).choose_and_run(number);
    }
    if (block.output >= l.n_output) {
        return ptx::await_previous_launch();
    }
    if (warp() < l.n_warp) {
        Consumer<IS_PART>(block).run();
    } else if (!IS_PART || warp() == l.n_warp) { // another part may have more
        Producer(block).run();
    }
}

__global__ void __launch_bounds__(MOST_WARPS * WARP) matvec_kernel(const __grid_constant__ Job<Layout> job) {
    if (HAS_ASYNC_COPIES) {
        run_block<false>(job, blockIdx.x);
    }
}

__global__ void __launch_bounds__(MOST_WARPS * WARP) matvec_parts_kernel(const __grid_constant__ Parts<Layout> parts) {
    if (HAS_ASYNC_COPIES) {
        const int part = parts.part_of(blockIdx.x);
        run_block<true>(parts.jobs[part], blockIdx.x - parts.first_blocks[part]);
    }
}

void launch(const Jobs<Layout> & jobs) {
    const Job<Layout> & first = jobs[0];
    if (const Layout & l = first.layout;
        jobs.size() == 1 && !l.is_exact && !first.routing.logits && !first.activations.token_gates) {
        return first.grid(l.all_blocks(), (l.n_warp + 1) * WARP, l.shared_bytes).run(matvec_kernel, first);
    }
    Parts<Layout> parts;
    int n_warp = 0, shared_bytes = 0;
    for (const Job<Layout> & job : jobs) {
        parts.add(job, job.layout.all_blocks());
        n_warp = greater(n_warp, job.layout.n_warp + 1);
        shared_bytes = greater(shared_bytes, job.layout.shared_bytes);
    }
    first.grid(parts.n_block, n_warp * WARP, shared_bytes).run(matvec_parts_kernel, parts);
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
        if (!job.snapshot.is_due) {
            job.read_snapshot();
        }
    }
    matvec::launch(jobs);
    if (sums_apart) {
        add_up_experts(sum, nullptr);
    }
}
