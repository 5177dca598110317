// The helper warps run ahead of the compute warps. For each chunk they fetch B and C, work out the head's decays, and
// build the masked matrix, so that no exponential is on the compute warps' path.

#pragma once

#include "cuda/fused/pipeline.cuh"
#include "cuda/ptx/copy.cuh"

namespace ssd::cuda::fused {

constexpr int N_MASKED_TILE = causal_tiles(CHUNK);
constexpr int TILES_PER_HELPER = ceil_div(N_MASKED_TILE, HELPER_WARPS);

// Helper 0 has the most tiles, so the last one writes the factors.
constexpr int FACTOR_HELPER = HELPER_WARPS - 1;

// What a helper reads from a record, a chunk before it needs it.
struct RecordPart {
    Tile gram[TILES_PER_HELPER];
    float2 B_scales, C_scales;

    SSD_DEVICE void load(const char * record, const Layout & layout, int helper) {
        const float * tiles = reinterpret_cast<const float *>(record + layout.gram_offset()) + lane() * 4;
        SSD_UNROLL for (int i = 0; i < TILES_PER_HELPER; ++i) {
            if (const int tile = i * HELPER_WARPS + helper; tile < N_MASKED_TILE) {
                SSD_UNROLL for (int r = 0; r < 2; ++r) { gram[i].set_row(r, Quad::at(tiles + tile * TILE_SIZE + r * WARP * 4)); }
            }
        }
        if (helper == FACTOR_HELPER) {
            const float2 * scales = reinterpret_cast<const float2 *>(record + layout.scales_offset());
            B_scales = scales[lane()];
            C_scales = scales[WARP + lane()];
        }
    }
};

template <int D_STATE, int TERMS>
SSD_DEVICE void run_helper(const Launch & launch, const Work & work, Pipeline<D_STATE, TERMS> pipeline, int helper) {
    constexpr Layout LAYOUT{D_STATE, TERMS};
    const ScanProblem & p = launch.problem;
    const int thread = helper * WARP + lane();
    const float A = p.A[work.head], dt_bias = p.dt_bias ? p.dt_bias[work.head] : 0;
    const int64_t record_stride = int64_t(p.n_group) * LAYOUT.record_bytes();
    const char * record = launch.record(work.seq.first_chunk + work.begin, work.head / p.heads_per_group(), LAYOUT.record_bytes());
    LogDecays<CHUNK> & log_decays = pipeline.control().log_decays[helper];

    auto steps = Decays<CHUNK>::load(p, work.seq, work.seq.chunk(work.begin), work.head);
    RecordPart part{};

    for (int c = work.begin; c < work.end; ++c, record += record_stride) {
        const Decays<CHUNK> decays(steps, work.seq.chunk(c).n_token, A, dt_bias);
        if (c + 1 < work.end) {
            steps = Decays<CHUNK>::load(p, work.seq, work.seq.chunk(c + 1), work.head);
        }
        __syncwarp();
        log_decays.set(decays);
        __syncwarp();
        if (c == work.begin) {
            ptx::await_previous_launch();
            part.load(record, LAYOUT, helper);
        }

        pipeline.await_empty();
        auto & stage = pipeline.stage();
        const uint32_t operands = ptx::shared_address(stage.B);
        if (!launch.shape.bulk_copy) {
            for (int byte = thread * 16; byte < LAYOUT.operand_bytes(); byte += HELPER_THREADS * 16) {
                ptx::copy_async(operands + byte, record + byte);
            }
            ptx::copy_commit();
        } else if (thread == WARP) {
            ptx::copy_bulk(operands, record, LAYOUT.operand_bytes(), pipeline.full_barrier());
        }

        SSD_UNROLL for (int i = 0; i < TILES_PER_HELPER; ++i) {
            if (const int tile = i * HELPER_WARPS + helper; tile < N_MASKED_TILE) {
                const Fragment<TERMS> masked(log_decays.mask(part.gram[i], causal_tile<CHUNK_TILES>(tile)));
                masked.store_operand(stage.masked + tile * OPERAND_TILE_BYTES, LAYOUT.masked_bytes());
            }
        }
        if (helper == FACTOR_HELPER) {
            const float B_scales[] = {part.B_scales.x, part.B_scales.y}, C_scales[] = {part.C_scales.x, part.C_scales.y};
            stage.factors.set(decays, B_scales, C_scales);
        }
        ptx::copy_wait<0>();
        ptx::publish_shared();
        pipeline.mark_full();
        if (c + 1 < work.end) {
            part.load(record + record_stride, LAYOUT, helper);
        }
    }
}

} // namespace ssd::cuda::fused
