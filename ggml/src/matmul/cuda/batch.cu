// out = epilogue(prologue(activations) weights^T) for up to 128 tokens. batch.h has the tiling.
//
// A block has an SM, and a run of steps (stream-K). Its weights come through a ring that takes most of the shared
// memory, and start before the launch before this one has ended. The blocks first share the encoding of the tokens,
// whose operands then come through a second ring. Each team decodes its rows into the left operand of wgmma, or of
// mma.sync on other cards, and leaves its sums of each tile in scratch. The block that draws a tile's last ticket adds
// those up, unless they are so many that a second launch is faster.

#include "matmul/cuda/batch_producers.cuh"
#include "matmul/cuda/batch_rows.cuh"

namespace ssd::matmul::batch {
namespace {

constexpr int PANEL_PRODUCTS = 4;

// Rows need not begin at multiples of 16 bytes, but every fourth does. So a map's row is four of the matrix's.
struct Maps {
    CUtensorMap of_parts[MOST_PARTS]; // or the gate's and up's
};

static_assert(sizeof(Maps) + sizeof(Parts<Layout>) <= 4096);

template <int WIDTH> class Consumer : Block<WIDTH> {
    using B = Block<WIDTH>;
    using B::job, B::l;

  public:
    SSD_DEVICE Consumer(const B & block, int warp)
        : B(block), warp(warp), operands(B::operand_ring()),
          weights(B::weight_ring(warp % TEAM_WARPS,
                                 ((warp / TEAM_WARPS * 8 << !job.is_paired()) + lane_row()) * l.pitch)) {}

    SSD_DEVICE void run() {
#pragma unroll 1
        for (int tile = this->first_tile, begin = this->first_step, left = this->n_own; left > 0; ++tile, begin = 0) {
            const int end = lesser(begin + left, l.n_step);
            with_device_format<&WeightFormat::is_quantized>(job.weights.type, [&](auto format) {
                float sums[WIDTH / 2] = {};
                multiply<decltype(format)>(sums, begin, end);
                Partials(job, tile).store(sums, this->number, warp);
            });
            if ((left -= end - begin) > 0 && tile == this->first_tile && l.finishes) {
                ptx::named_arrive(FIRST_TILE_STORED, l.n_team * TEAM_THREADS + WARP);
            }
        }
    }

  private:
    template <class Format> SSD_DEVICE void multiply(float (&sums)[WIDTH / 2], int begin, int end) {
        constexpr int STEP_BYTES = Format::piece(0, 2).offset - Format::piece(0, 0).offset;
        const Decoding decoding(job.weights.codebook);
        const int n_column = job.weights.n_column - lane() % 4 * 2 * QUARTER;
        const int n_whole = held(ceil_div(n_column, STEP)),
                  apart = job.is_paired() ? this->quarter_bytes() / 2 : 8 * l.pitch;
        const uint32_t start = held((4 * lane_row() + warp % TEAM_WARPS) * uint32_t(job.weights.row_bytes));
        const bool arrives = held(lane() == 0);
        pin(sums);
#pragma unroll 1
        for (int step = begin; step < end; ++step) {
            const int skew = Format::ALIGNMENT == 16 ? 0 : (start + step * STEP_BYTES) % 16;
            const char * const first = ptx::swizzled_shared() + weights.offset + skew;
            weights.await_full();
            Row<Format> rows[2] = {{first, step >= n_whole, decoding}, {first + apart, step >= n_whole, decoding}};
            SSD_UNROLL
            for (int panel = 0; panel < STEP_PANELS; ++panel) {
                uint32_t words[PANEL_PRODUCTS][4];
                SSD_UNROLL
                for (int r = 0; r < 2; ++r) {
                    if (panel % 2 == 0) {
                        rows[r].load(panel / 2);
                    }
                    SSD_UNROLL
                    for (int i = 0; i < 2 * PANEL_PRODUCTS; ++i) {
                        words[i / 2][i % 2 * 2 + r] = rows[r].pair(panel % 2 * PANEL_PRODUCTS + i / 2, i % 2);
                    }
                }
                multiply_panel(sums, words, panel % B::STAGE_PANELS);
                if ((panel + 1) % B::STAGE_PANELS == 0) {
                    operands.release(arrives);
                }
            }
            weights.release(arrives);
        }
        pin(sums);
    }

    // The same value, which ptxas then keeps and does not work out again in each step.
    SSD_DEVICE static int held(int value) { return __shfl_sync(ALL_LANES, value, lane()); }

    SSD_DEVICE static void pin(float (&sums)[WIDTH / 2]) {
        if constexpr (ptx::HAS_WGMMA) {
            ptx::pin(sums);
        }
    }

    // With that panel of the operands' stage. Other teams decode while this one waits for its products.
    SSD_DEVICE void multiply_panel(float (&sums)[WIDTH / 2], uint32_t (&words)[PANEL_PRODUCTS][4], int panel) {
        SSD_UNROLL
        for (int k = 0; k < PANEL_PRODUCTS && ptx::HAS_WGMMA; ++k) {
            ptx::pin(words[k]);
        }
        if (panel == 0) {
            operands.await_full();
        }
        if constexpr (ptx::HAS_WGMMA) {
            const uint64_t right = ptx::wgmma_swizzled_descriptor(operands.address()) + panel * B::PANEL_BYTES / 16;
            ptx::wgmma_fence();
            SSD_UNROLL
            for (int k = 0; k < PANEL_PRODUCTS; ++k) {
                ptx::wgmma_add<false>(sums, words[k], right + 2 * k);
            }
            ptx::wgmma_commit();
            ptx::wgmma_wait<0>();
        } else {
            const uint32_t lines = operands.address() + panel * B::PANEL_BYTES + lane() % 8 * LINE_BYTES;
            SSD_UNROLL
            for (int i = 0; i < WIDTH / 4; ++i) { // two products of eight tokens
                const int k = i / (WIDTH / 8) * 2, tile = i % (WIDTH / 8);
                uint32_t right[4];
                ptx::load_matrices(right, lines + 8 * tile * LINE_BYTES + swizzled(lane(), 2 * k + lane() / 8));
                ptx::mma(sums + 4 * tile, words[k], right[0], right[1]);
                ptx::mma(sums + 4 * tile, words[k + 1], right[2], right[3]);
            }
            if (panel == B::STAGE_PANELS - 1) {
                ptx::proxy_fence_shared();
            }
        }
    }

    int warp;
    Ring operands, weights;
};

// For one warp. It draws the first tile's ticket while the teams go on.
template <int WIDTH> SSD_DEVICE void draw_tickets(const Block<WIDTH> & block) {
    const Layout & l = block.l;
    const auto draw = [&](const Partials & partials, bool & is_last) {
        unsigned * const ticket = block.job.context.tickets + N_TICKET + l.first_ticket + partials.first_block;
        if (const unsigned last = partials.count - 1; lane() == 0) {
            is_last = last == 0 || ptx::draw_ticket(ticket, last) == last;
        }
        __syncwarp();
    };
    const Partials first(block.job, block.first_tile), last(block.job, block.last_tile());
    if (block.last_tile() > block.first_tile) {
        ptx::named_wait(FIRST_TILE_STORED, l.n_team * TEAM_THREADS + WARP);
        draw(first, block.messages().finishes_first);
    }
    block.meet(ALL_STORED);
    draw(last, block.messages().finishes_last);
    block.meet(LAST_TICKET_DRAWN);
}

template <int WIDTH> class Worker : Block<WIDTH> {
    using B = Block<WIDTH>;
    using B::job, B::l;

  public:
    SSD_DEVICE Worker(const B & block, int warp) : B(block), warp(warp) {}

    SSD_DEVICE void run() const {
        if (l.encodes) {
            encode_tokens();
        }
        ptx::await_previous_launch();
        if (warp < l.n_team * TEAM_WARPS) {
            Consumer<WIDTH>(*this, warp).run();
        }
        if (l.finishes) {
            finish();
        }
    }

  private:
    SSD_DEVICE void encode_tokens() const {
        prefetch_norm(job.activations);
        Messages & messages = this->messages();
#pragma unroll 1
        for (B::meet(TOKEN_CLAIMED); messages.token < job.activations.n_token; B::meet(TOKEN_CLAIMED)) {
            ptx::await_previous_launch();
            with_prologue(job.activations, [&](auto function) {
                const float2 own = encode<WIDTH, B::WORKER_WARPS>(job, function, warp, messages.token, messages.factor);
                if (lane() == 0) {
                    messages.of_warps[warp] = own;
                }
            });
            __syncwarp();
            B::meet(TOKEN_WRITTEN);
        }
    }

    // A warp keeps about as many loads on their way as its registers hold.
    SSD_DEVICE void finish() const {
        constexpr int LOADS = WIDTH == MOST_TOKENS ? 12 : 8;
        const int n_pair = l.n_team * WIDTH / 2 / B::WORKER_WARPS; // for each warp
        B::meet(ALL_STORED);
#pragma unroll 1
        for (int tile = this->first_tile, last = this->last_tile(); tile <= last; ++tile) {
            const Partials partials(job, tile);
            if (tile == last) {
                B::meet(LAST_TICKET_DRAWN);
            }
            const Messages & told = this->messages();
            if (tile == last ? told.finishes_last : tile > this->first_tile || told.finishes_first) {
                WIDTH > LEAST_WIDTH && n_pair >= 3 && partials.count <= LOADS / 4 ? finish_tile<4, LOADS / 4>(partials)
                : n_pair >= 2 && partials.count <= LOADS / 2                      ? finish_tile<2, LOADS / 2>(partials)
                                                                                  : finish_tile<1, 9>(partials);
            }
        }
    }

    template <int PAIRS, int AT_ONCE> SSD_DEVICE void finish_tile(const Partials & partials) const {
#pragma unroll 1
        for (int i = warp * 2 * PAIRS; i < l.n_team * WIDTH; i += B::WORKER_WARPS * 2 * PAIRS) {
            if (i % WIDTH < job.activations.n_token) {
                partials.finish<PAIRS, AT_ONCE>(i / WIDTH, i % WIDTH);
            }
        }
    }

    int warp;
};

constexpr int threads_of(int width) { return (most_teams(width) + 1) * TEAM_THREADS; }

template <int WIDTH>
__global__ void __launch_bounds__(threads_of(WIDTH), 1)
    batch_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Parts<Layout> parts) {
    if (!HAS_ASYNC_COPIES || (!ptx::HAS_WGMMA && WIDTH > MOST_MMA_TOKENS)) {
        return;
    }
    const int part = parts.part_of(blockIdx.x), own = warp(), role = own - Block<WIDTH>::WORKER_WARPS;
    const Block<WIDTH> block(parts.jobs[part], blockIdx.x - parts.first_blocks[part]);
    const Layout & l = block.l;
    if (own < greater(l.n_weight_stage, l.n_operand_stage) && lane() == 0) {
        block.init_barriers(own);
    }
    __syncthreads();
    if (role < 0) {
        Worker<WIDTH>(block, own).run();
    } else if (role < (l.has_map ? 1 : COPYING_WARPS)) {
        WeightProducer<WIDTH>(block).run(maps.of_parts + part, role);
    } else if (role == COPYING_WARPS) {
        OperandProducer<WIDTH>(block, parts.n_block).run();
    } else if (role > COPYING_WARPS && l.finishes) {
        draw_tickets(block);
    }
}

// A block has a team's rows, and a warp has some of its tokens.
template <int PAIRS, int AT_ONCE>
__global__ void __launch_bounds__(TEAM_THREADS, 8) batch_finish_kernel(const __grid_constant__ Parts<Layout> parts) {
    ptx::release_next_launch();
    const int part = parts.part_of(blockIdx.x), number = blockIdx.x - parts.first_blocks[part];
    const BatchJob & job = parts.jobs[part];
    const Partials partials(job, number / job.layout.n_team);
    const int token = (blockIdx.y * TEAM_WARPS + warp()) * 2 * PAIRS;
    ptx::await_previous_launch();
    if (token < job.activations.n_token) {
        partials.finish<PAIRS, AT_ONCE>(number % job.layout.n_team, token);
    }
}

CUtensorMap map_of(const BatchJob & job, const char * matrix) {
    const Weights & w = job.weights;
    return tensor_map({CU_TENSOR_MAP_DATA_TYPE_UINT32,
                       const_cast<char *>(matrix),
                       2,
                       {cuuint64_t(w.row_bytes), cuuint64_t(w.n_row / TEAM_WARPS)},
                       {cuuint64_t(TEAM_WARPS * w.row_bytes)},
                       {cuuint32_t(job.layout.pitch / 4), cuuint32_t(8 * job.layout.n_team)},
                       CU_TENSOR_MAP_SWIZZLE_NONE});
}

void finish_apart(const Jobs<Layout> & jobs) {
    Parts<Layout> parts;
    for (const BatchJob & job : jobs) {
        parts.add(job, job.layout.n_tile * job.layout.n_team);
    }
    const Layout & l = jobs[0].layout;
    const bool has_many = l.n_step > 4 * l.block_steps && l.width < MOST_TOKENS / 2;
    const int block_tokens = TEAM_WARPS * (has_many ? 2 : 4);
    jobs[0]
        .grid(dim3(parts.n_block, ceil_div(jobs[0].activations.n_token, block_tokens)), TEAM_THREADS)
        .run(has_many ? batch_finish_kernel<1, 9> : batch_finish_kernel<2, 4>, parts);
}

} // namespace
} // namespace ssd::matmul::batch

void ssd::matmul::run(Jobs<batch::Layout> jobs, bool is_prepared) {
    using namespace batch;
    const Layout & l = jobs[0].layout;
    Parts<Layout> parts;
    Maps maps{};
    int shared_bytes = 0;
    for (BatchJob & job : jobs) {
        job.layout.encodes = !is_prepared;
        if (job.layout.has_map) {
            maps.of_parts[parts.n_part] = map_of(job, job.weights.data);
        }
        parts.add(job, job.layout.n_block());
        shared_bytes = greater(shared_bytes, job.layout.shared_bytes);
    }
    if (l.has_map && jobs[0].is_paired()) {
        maps.of_parts[1] = map_of(jobs[0], jobs[0].up_weights);
    }
    jobs[0]
        .grid(parts.n_block, threads_of(l.width), shared_bytes)
        .run(l.width == 16   ? batch_kernel<16>
             : l.width == 32 ? batch_kernel<32>
             : l.width == 64 ? batch_kernel<64>
                             : batch_kernel<128>,
             maps, parts);
    if (!l.finishes) {
        finish_apart(jobs);
    }
}
