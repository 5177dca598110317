// raw[use] = epilogue(activations[use] weights[its expert]^T) for few tokens, in one launch that reads an expert once
// for every eight of its uses. few_grouped.h has the tiling, and few_runs.cuh each block's share.
//
// A producer warp brings adjacent rows through a ring. As a run begins, each consumer warp gathers its own panel of the
// group's rows into registers, while the ring goes on filling. It passes each tile's sums to a finisher warp, which
// adds a team's in the warps' order and applies the epilogue.

#include "arch/stage_ring.cuh"
#include "matmul/cuda/few_engines.cuh"
#include "matmul/cuda/few_runs.cuh"

namespace ssd::matmul::few_grouped {
namespace {

using few::BUFFER_BYTES, few::PANEL;
static_assert(SUM_SLOTS * SLOT_BYTES <= BUFFER_BYTES);

constexpr int MOST_PREFETCHED_BYTES = 16 << 20; // of a shared expert, so that an L2 cache keeps them

// What the warps of a block have in common.
struct Block {
    SSD_DEVICE explicit Block(const Launch & launch)
        : launch(launch), l(launch.layout), weights(dynamic_shared(), l.n_stage, shared_at<char>(l.barriers)),
          sums(shared_at<char>(l.buffers), SUM_SLOTS, shared_at<char>(l.barriers + 16 * MOST_STAGES)) {}

    SSD_DEVICE char * stage() const { return dynamic_shared() + weights.number() * l.stage_bytes; }

    // A paired stage has all the gate's rows, and then all those of up.
    SSD_DEVICE static int stage_rows(const Product & p, const Part & part) { return part.n_team * tile_rows(p); }

    SSD_DEVICE static int panels_of(const Run & run, const Product & p, const Part & part) {
        return lesser(ceil_div(p.weights.n_column, PANEL) - run.split * part.n_panel, part.n_panel);
    }

    // The first of the result's rows for an assignment, or a dense product's token.
    SSD_DEVICE static float * rows_of(const Product & p, const Part & part, unsigned member) {
        const unsigned n_used = greater(p.routing.n_used, 1), token = member / n_used;
        const int row = token * part.n_slot + part.first_slot + (member - token * n_used) * part.n_split;
        return p.epilogue.raw + int64_t(row) * p.weights.n_row;
    }

    const Launch & launch;
    const Layout & l;
    StageRing<0> weights;
    StageRing<SLOT_BYTES> sums; // of the first warp
};

// While the ring drains, it writes what needs no weights.
class Producer : Block {
  public:
    using Block::Block;

    SSD_DEVICE void run() {
        for (Runs runs(launch); runs.advance();) {
            copy(runs.run(), runs.product(), runs.part());
        }
        ptx::await_previous_launch();
        find_gate_logits();
        clear_void_rows();
        if (!l.has_tma) {
            finish_copies();
        }
    }

  private:
    SSD_DEVICE void copy(const Run & run, const Product & p, const Part & part) {
        const int row_bytes = int(p.weights.row_bytes), n_row = stage_rows(p, part);
        const int begin = run.split * part.n_panel * part.panel_bytes;
        const int bytes = lesser(part.n_panel * part.panel_bytes, row_bytes - begin);
        int64_t offset = run.expert * p.weights.expert_bytes + int64_t(run.first_row) * row_bytes + begin;
#pragma unroll 1
        for (int left = run.end_row - run.first_row; left > 0; left -= n_row, offset += n_row * row_bytes) {
            const auto for_pieces = [&](auto copy_piece) {
                const int n_piece = part.is_padded ? lesser(left, n_row) : 1;
                const int piece_bytes = part.is_padded ? bytes : lesser(left, n_row) * row_bytes;
#pragma unroll 1
                for (int matrix = 0; matrix <= p.is_paired(); ++matrix) {
                    const char * from = (matrix ? p.up_weights : p.weights.data) + offset;
                    uint32_t to = ptx::shared_address(stage()) + matrix * n_row * part.pitch;
#pragma unroll 1
                    for (int i = 0; i < n_piece; ++i, from += row_bytes, to += part.pitch) {
                        const int skew = uintptr_t(from) % 16;
                        copy_piece(to, from - skew, (skew + piece_bytes + 15) & ~15);
                    }
                }
            };
            if (++n_issued > l.window) {
                landing.await_full();
                landing.advance();
            }
            weights.await_empty();
            ptx::proxy_fence_shared();
            l.has_tma ? copy_by_tma(for_pieces) : copy_by_lanes(for_pieces);
            __syncwarp();
            weights.advance();
        }
    }

    template <class ForPieces> SSD_DEVICE void copy_by_tma(ForPieces for_pieces) const {
        if (ptx::elect_one()) {
            const uint64_t policy = ptx::evict_first();
            int all_bytes = 0;
            for_pieces([&](uint32_t to, const char * from, int bytes) {
                ptx::copy_expected(to, from, bytes, weights.full(), policy);
                all_bytes += bytes;
            });
            ptx::arrive_and_expect(weights.full(), all_bytes);
        }
    }

    template <class ForPieces> SSD_DEVICE void copy_by_lanes(ForPieces for_pieces) const {
        for_pieces([&](uint32_t to, const char * from, int bytes) {
#pragma unroll 4
            for (int at = 16 * lane(); at < bytes; at += 16 * WARP) {
                ptx::copy_async(to + at, from + at);
            }
        });
        ptx::arrive_after_copies(weights.full());
    }

    // An id that names no expert is in no group.
    SSD_DEVICE void clear_void_rows() const {
        const Product & p = launch.products[0];
        for (int first = blockIdx.x; first < p.routing.n_assignment(); first += WARP * l.n_block) {
            const int own = first + lane() * l.n_block;
            const bool is_void =
                own < p.routing.n_assignment() && unsigned(id_of(p.routing, own)) >= unsigned(p.routing.n_expert);
            for (unsigned voids = __ballot_sync(ALL_LANES, is_void); voids; voids &= voids - 1) {
                float * const rows = rows_of(p, l.parts[0], first + (__ffs(voids) - 1) * l.n_block);
#pragma unroll 1
                for (int i = lane(); i < l.parts[0].n_split * p.weights.n_row; i += WARP) {
                    rows[i] = 0;
                }
            }
        }
    }

    // Of a shared expert's gate for each token.
    SSD_DEVICE void find_gate_logits() const {
        constexpr int BATCH = 8;
        const Activations & a = launch.products[1].activations;
        for (int token = blockIdx.x; l.n_part > 1 && a.gate_weights && token < a.n_token; token += l.n_block) {
            float sum = 0;
#pragma unroll 1
            for (int first = 4 * lane(); first < a.n_column; first += BATCH * 4 * WARP) {
                float4 x[BATCH], w[BATCH];
                SSD_UNROLL
                for (int i = 0; i < BATCH; ++i) {
                    const int column = first + i * 4 * WARP;
                    x[i] = ptx::load_quad(a.data + token * a.stride + column, column < a.n_column);
                    w[i] = ptx::load_quad(a.gate_weights + column, column < a.n_column);
                }
                SSD_UNROLL
                for (int i = 0; i < BATCH; ++i) {
                    sum += fmaf(x[i].x, w[i].x, x[i].y * w[i].y) + fmaf(x[i].z, w[i].z, x[i].w * w[i].w);
                }
            }
            a.gate_logits[token] = warp_sum(sum);
        }
    }

    StageRing<0> landing = weights; // the oldest stage that may be on its way
    int n_issued = 0;
};

// Rows past a run's last are stale bytes, and their sums are dropped.
class Consumer : Block {
  public:
    SSD_DEVICE Consumer(const Launch & launch, int warp) : Block(launch), warp(warp) {}

    SSD_DEVICE void run() {
        for (Runs runs(launch); runs.advance();) {
            take(runs.run(), runs.product(), runs.part());
        }
    }

  private:
    SSD_DEVICE void take(const Run & run, const Product & p, const Part & part) {
        const int team = unsigned(warp) / part.n_panel, own = warp - team * part.n_panel;
        if (team >= part.n_team || own >= panels_of(run, p, part)) {
            return for_stages(run, stage_rows(p, part), [](const char *) { return float4{}; });
        }
        const int panel = run.split * part.n_panel + own;
        few::Operand x;
        gather(run, p, part, panel, x);

        const uint32_t start = lane_row() * uint32_t(p.weights.row_bytes) + (panel - own) * part.panel_bytes;
        const int row = (team * tile_rows(p) + lane_row()) * part.pitch + own * part.panel_bytes +
                        (part.is_padded ? start % 16 : 0);
        const int apart = (p.is_paired() ? stage_rows(p, part) : TILE_ROWS / 2) * part.pitch;
        with_quantized_format(p.weights.type, [&](auto format) {
            const few::Multiplier<decltype(format)> multiply(x, p.weights, panel);
            for_stages(run, stage_rows(p, part),
                       [&](const char * stage) { return multiply(stage + row, stage + row + apart); });
        });
    }

    // The finisher must be done with the warp's buffer.
    SSD_DEVICE void gather(const Run & run, const Product & p, const Part & part, int panel, few::Operand & x) const {
        const int own_row = unsigned(run.members[lesser(lane(), run.n_member - 1)]) / part.sharing;
        StageRing<SLOT_BYTES> ahead = sums;
        SSD_UNROLL
        for (int i = 0; i < SUM_SLOTS; ++i, ahead.advance()) {
            ahead.await_empty();
        }
        few::encode(
            Function<Prologue::NONE>{p.activations.glu}, p.activations, run.n_member,
            [&](int member) { return __shfl_sync(ALL_LANES, own_row, member); }, panel,
            few::wants_interleaved(p.weights.type), shared_at<char>(l.buffers + warp * BUFFER_BYTES), nullptr, x);
    }

    template <class Multiply> SSD_DEVICE void for_stages(const Run & run, int n_row, Multiply multiply) {
        const int own = warp * BUFFER_BYTES + 16 * lane();
#pragma unroll 1
        for (int left = run.end_row - run.first_row; left > 0; left -= n_row) {
            weights.await_full();
            const float4 products = multiply(stage());
            weights.release<1>();
            sums.await_empty();
            *reinterpret_cast<float4 *>(sums.stage() + own) = products;
            __syncwarp();
            ptx::barrier_arrive(sums.full(), lane() == 0);
            sums.advance();
        }
    }

    int warp;
};

// A lane has two members of one team's tile, and its value 2r + j is row r and member j. With few members, the warp
// takes several tiles at once.
class Finisher : Block {
  public:
    using Block::Block;

    SSD_DEVICE void run() {
        ptx::await_previous_launch();
        for (Runs runs(launch); runs.advance();) {
            const Product & p = runs.product();
            p.is_paired() ? finish<true>(runs.run(), p, runs.part()) : finish<false>(runs.run(), p, runs.part());
        }
    }

  private:
    template <bool IS_PAIRED> SSD_DEVICE void finish(const Run & run, const Product & p, const Part & part) {
        constexpr int ROWS = IS_PAIRED ? TILE_ROWS / 2 : TILE_ROWS, APART = IS_PAIRED ? 0 : TILE_ROWS / 2;
        const int shift = (run.n_member > 2) + (run.n_member > 4), at_once = 4 >> shift;
        const int pair = lane() % 4 & ((1 << shift) - 1), own_team = lane() % 4 >> shift;
        const Epilogue & e = p.epilogue;
        float *outs[2], factors[2], scales[2];
        const float * biases[2];
        int end_rows[2]; // of each member, or 0 if it does not exist
        SSD_UNROLL
        for (int i = 0; i < 2; ++i) {
            const int place = 2 * pair + i, member = run.members[lesser(place, run.n_member - 1)];
            outs[i] = rows_of(p, part, member) + run.split * p.weights.n_row;
            end_rows[i] = place < run.n_member ? run.end_row : 0;
            factors[i] = !e.is_summed     ? 1
                         : p.is_grouped() ? __ldcg(p.routing.weights + member)
                                          : gate_of_token(p.activations, member);
            const bool is_up = i > 0 && IS_PAIRED;
            const float *const own_scales = is_up ? p.up_scales : e.scales, *const own_biases =
                                                                                is_up ? p.up_biases : e.biases;
            scales[i] = own_scales ? own_scales[run.expert] : 1;
            biases[i] = own_biases && run.split == 0 ? own_biases + run.expert * e.bias_stride : nullptr;
            for (int row = run.first_row + 8 * lane(); biases[i] && row < run.end_row; row += 8 * WARP) {
                ptx::prefetch(biases[i] + row);
            }
        }
        const Glu glu = e.glu;
        const bool has_biases = biases[0] || biases[1], squares = e.output == Output::SQUARED_RELU;
        const int n_panel = panels_of(run, p, part), n_team = part.n_team, team_bytes = part.n_panel * BUFFER_BYTES;
#pragma unroll 1
        for (int first = run.first_row, end = run.end_row; first < end; first += n_team * ROWS) {
            sums.await_full();
            if (l.releases_late) {
                ptx::release_next_launch();
            }
#pragma unroll 1
            for (int team = own_team; team < n_team; team += at_once) {
                const int row = first + team * ROWS + lane_row();
                float addends[2] = {};
                if (has_biases) {
                    SSD_UNROLL
                    for (int r = 0; r < 2; ++r) {
                        addends[r] = biases[r] && row + r * APART < end ? biases[r][row + r * APART] : 0;
                    }
                }
                const Quad sum = sum_of(sums.stage() + team * team_bytes + 16 * (4 * lane_row() + pair), n_panel);
                const Quad values = make_quad([&](int i) { return fmaf(sum[i], scales[i / 2], addends[i / 2]); });
                SSD_UNROLL
                for (int i = 0; i < (IS_PAIRED ? 2 : 4); ++i) {
                    const float value = IS_PAIRED ? of_gate(glu, values[i]) * of_up(glu, values[i % 2 + 2])
                                        : squares ? squared_relu(values[i])
                                                  : values[i] * factors[i % 2];
                    ptx::store_word(outs[i % 2] + row + i / 2 * APART, __float_as_uint(value),
                                    row + i / 2 * APART < end_rows[i % 2]);
                }
            }
            sums.release<1>();
        }
    }

    // Of adjacent warps.
    SSD_DEVICE static Quad sum_of(const char * first, int n_warp) {
        const auto term = [&](int i) { return *reinterpret_cast<const Quad *>(first + i * BUFFER_BYTES); };
        Quad sum = n_warp % 2 ? term(n_warp - 1) : Quad{};
#pragma unroll 1
        for (int i = 0; i + 1 < n_warp; i += 2) {
            const Quad a = term(i), b = term(i + 1);
            sum = make_quad([&](int j) { return sum[j] + (a[j] + b[j]); });
        }
        return sum;
    }
};

// For one thread of each block, while memory is idle: a router is at work.
SSD_DEVICE void prefetch_shared_expert(const Product & p, int n_block) {
    const int64_t bytes =
        lesser<int64_t>(p.weights.n_row * p.weights.row_bytes, MOST_PREFETCHED_BYTES >> p.is_paired());
    const int n_unit = int(bytes / 16), share = ceil_div(n_unit, n_block), first = blockIdx.x * share;
    for (int matrix = 0; matrix <= p.is_paired() && first < n_unit; ++matrix) {
        ptx::prefetch_bulk((matrix ? p.up_weights : p.weights.data) + 16 * first, 16 * lesser(share, n_unit - first));
    }
    if (p.activations.gate_weights && blockIdx.x == 0) {
        ptx::prefetch_bulk(p.activations.gate_weights, 4 * p.activations.n_column);
    }
}

// Its registers let an SM hold two blocks of half as many consumers.
__global__ void __launch_bounds__((MOST_WARPS + 4) * WARP, 1)
    few_grouped_kernel(const __grid_constant__ Launch launch) {
    if (!HAS_ASYNC_COPIES) {
        return;
    }
    const Layout & l = launch.layout;
    const RunFinder finder(launch);
    finder.clear();
    if (threadIdx.x == 0) {
        const Block block(launch);
        block.weights.init(l.has_tma ? 1 : WARP, l.n_warp);
        block.sums.init(l.n_warp, 1);
        ptx::proxy_fence_shared();
    }
    if (threadIdx.x == WARP && l.n_part > 1 && !l.follows) {
        prefetch_shared_expert(launch.products[1], l.n_block);
    }
    __syncthreads();
    if (!l.follows) {
        ptx::await_previous_launch();
    }
    if (!l.releases_late) {
        ptx::release_next_launch();
    }
    finder.count();
    __syncthreads();
    finder.find();
    __syncthreads();
    const int own = warp();
    own < l.n_warp ? Consumer(launch, own).run() : own == l.n_warp ? Finisher(launch).run() : Producer(launch).run();
}

} // namespace

void multiply(const std::vector<Product> & products, const Layout & l, const Context & context) {
    const OnDevice device(context.ordinal);
    Launch launch{{}, l};
    std::copy(products.begin(), products.end(), launch.products);
    chained(l.link, l.n_block, (l.n_warp + 2) * WARP, l.shared_bytes, context.stream).run(few_grouped_kernel, launch);
    if (products[0].epilogue.is_summed) {
        matmul::Launch sum{products[0], Path::FEW, Encoding::NONE, {l.link.dependent_launch, 0, 0}, context, 1};
        sum.routing.n_used = l.parts[0].n_slot;
        add_up_experts(sum, nullptr);
    }
}

} // namespace ssd::matmul::few_grouped
