// The helper warps run ahead of the compute warps. For each chunk they fetch B and C, work out the head's decays, and
// build the masked matrix, so that no exponential is on the compute warps' path.

#pragma once

#include "cuda/fused/pipeline.cuh"
#include "cuda/ptx/copy.cuh"

namespace ssd::cuda::fused {

// Each helper takes two tiles below the diagonal and the diagonal tile of its own number. Each also has a job.
static_assert(CHUNK_TILES == 4 && HELPER_WARPS == 3);
enum HelperJob { LAST_TILE, FETCH, FACTORS };

SSD_DEVICE CausalTile tile_of_helper(int helper, int i) {
    return i == 0 ? CausalTile{0, helper + 1} : i == 1 ? CausalTile{1 + helper / 2, 3 - (helper == 0)} : i == 2 ? CausalTile{helper, helper} : CausalTile{3, 3};
}

SSD_DEVICE int index_of(CausalTile tile) { return causal_index<CHUNK_TILES>(tile.source, tile.target); }

// What a helper reads from a record, a chunk before it needs it.
struct RecordPart {
    Tile gram[4]; // in place of the last, FACTORS has its tokens' scales of B and of C

    SSD_DEVICE void load(const char * record, const Layout & layout, int helper) {
        const float * tiles = reinterpret_cast<const float *>(record + layout.gram_offset()) + lane() * 4;
        SSD_UNROLL for (int i = 0; i < 4; ++i) {
            const float * tile = tiles + index_of(tile_of_helper(helper, i)) * TILE_SIZE;
            const float * scales = reinterpret_cast<const float *>(record + layout.scales_offset()) + lane() * 4;
            if (i < 3 || helper != FETCH) {
                gram[i].set_row(0, Quad::at(i == 3 && helper == FACTORS ? scales : tile));
            }
            if (i < 3 || helper == LAST_TILE) {
                gram[i].set_row(1, Quad::at(tile + WARP * 4));
            }
        }
    }
};

// A lane's two values of dt in each chunk.
template <bool MIXER> class StepStream {
  public:
    SSD_DEVICE StepStream(const ScanProblem & p, const Work & work) : rows(p.dt), work(work), first(work.seq.offset(p.dt, 0) + work.head) {}

    SSD_DEVICE Decays<CHUNK>::Steps load(int c) const {
        const Chunk chunk = work.seq.chunk(lesser(c, work.end - 1));
        Decays<CHUNK>::Steps steps{};
        SSD_UNROLL for (int i = 0; i < 2; ++i) {
            const int token = chunk.start + Decays<CHUNK>::token(i);
            const int64_t offset = first + token * rows.stride_token;
            const float * value = static_cast<const float *>(rows.data) + offset;
            const bool is_real = Decays<CHUNK>::token(i) < chunk.n_token;
            if (MIXER || __builtin_expect(rows.type == GGML_SSD_F32, true)) {
                steps.dt[i] = is_real ? *value : 0;
                if (token + AHEAD < work.seq.n_body_token) {
                    ptx::prefetch(value + AHEAD * rows.stride_token);
                }
            } else if (is_real) {
                steps.dt[i] = widen(static_cast<const uint16_t *>(rows.data)[offset], rows.type);
            }
        }
        return steps;
    }

  private:
    static constexpr int AHEAD = 2 * CHUNK;

    const ggml_ssd_rows & rows;
    const Work & work;
    const int64_t first;
};

template <bool MIXER, int D_STATE, int TERMS>
SSD_DEVICE void run_helper(const Launch & launch, const Work & work, Pipeline<D_STATE, TERMS> pipeline, int helper) {
    constexpr Layout LAYOUT{D_STATE, TERMS};
    const ScanProblem & p = launch.problem;
    const int thread = helper * WARP + lane();
    const float A = p.A[work.head], dt_bias = MIXER ? p.dt_bias[work.head] : 0;
    const int64_t record_stride = int64_t(p.n_group) * LAYOUT.record_bytes();
    const char * record = launch.record(work.seq.first_chunk + work.begin, work.head / p.heads_per_group(), LAYOUT.record_bytes());
    LogDecays<CHUNK> & log_decays = pipeline.control().log_decays[helper];

    const StepStream<MIXER> dt(p, work);
    auto steps = dt.load(work.begin);
    RecordPart part{}, next_part{};
    ptx::await_previous_launch();
    next_part.load(record, LAYOUT, helper);

    for (int c = work.begin; c < work.end; ++c, record += record_stride) {
        const Decays<CHUNK> decays(steps, work.seq.chunk(c).n_token, A, dt_bias);
        __syncwarp();
        log_decays.set(decays);
        __syncwarp();
        part = next_part;
        steps = dt.load(c + 1);
        next_part.load(c + 1 < work.end ? record + record_stride : record, LAYOUT, helper);

        pipeline.await_empty();
        auto & stage = pipeline.stage();
        const uint32_t operands = ptx::shared_address(stage.B);
        if (!launch.shape.bulk_copy) {
#pragma unroll 2
            for (int byte = thread * 16; byte < LAYOUT.operand_bytes(); byte += HELPER_THREADS * 16) {
                ptx::copy_async(operands + byte, record + byte);
            }
            ptx::copy_commit();
        } else if (thread == FETCH * WARP) {
            ptx::copy_bulk(operands, record, LAYOUT.operand_bytes(), pipeline.full_barrier());
        }

        SSD_UNROLL for (int i = 0; i < 4; ++i) {
            if (const CausalTile tile = tile_of_helper(helper, i); i < 3 || helper == LAST_TILE) {
                const Fragment<TERMS> masked(i < 2 ? log_decays.template mask<false>(part.gram[i], tile) : log_decays.mask(part.gram[i], tile));
                masked.store_operand(stage.masked + index_of(tile) * OPERAND_TILE_BYTES, LAYOUT.masked_bytes());
            }
        }
        if (helper == FACTORS) {
            const Quad scales = part.gram[3].row(0);
            stage.factors.set(decays, scales.v, scales.v + 2);
        }
        ptx::copy_wait<0>();
        ptx::publish_shared();
        pipeline.mark_full();
    }
}

} // namespace ssd::cuda::fused
