// The helper warps run ahead of the compute warps, so that no exponential is on their path. For each chunk one helper
// works out the head's decays, the other two build the masked matrix from them, and B and C are fetched meanwhile.

#pragma once

#include "arch/ptx/copy.cuh"
#include "ops/mamba2/scan/cuda/fused/readiness.cuh"

namespace ssd::cuda::fused {

constexpr int DECAY_HELPER = HELPER_WARPS - 1;

// A lane's two values of dt in each chunk.
template <bool MIXER, bool GATED> class StepStream {
  public:
    SSD_DEVICE StepStream(const ScanProblem & p, const Work & work)
        : rows(p.dt), work(work), first(work.seq.offset(p.dt, 0) + work.head) {}

    SSD_DEVICE Decays<CHUNK>::Steps load(int c) const {
        const Chunk chunk = work.seq.chunk(lesser(c, work.end - 1));
        Decays<CHUNK>::Steps steps{};
        SSD_UNROLL
        for (int i = 0; i < 2; ++i) {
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
                if (GATED && token + AHEAD < work.seq.n_body_token) {
                    ptx::prefetch(static_cast<const uint16_t *>(rows.data) + offset + AHEAD * rows.stride_token);
                }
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

template <int D_STATE, int TERMS, FusedForm FORM> class Helper {
    static constexpr bool RELAY = FORM == FusedForm::RELAY, SPECIALISED = FORM == FusedForm::SPECIALISED;

  public:
    SSD_DEVICE Helper(const Launch & launch, const Work & work, Pipeline<D_STATE, TERMS> pipeline, int number)
        : launch(launch), work(work), pipeline(pipeline), number(number),
          record_stride(int64_t(launch.problem.n_group) * Layout{D_STATE, TERMS}.record_bytes()),
          record(launch.record(work.seq.first_chunk + work.begin, work.head / launch.problem.heads_per_group(),
                               Layout{D_STATE, TERMS}.record_bytes())) {}

    template <bool MIXER, bool GATED> SSD_DEVICE void make_decays(float gate_bias) {
        constexpr int SCALES = Layout{D_STATE, TERMS}.scales_offset();
        const ScanProblem & p = launch.problem;
        const float A = p.A[work.head], dt_bias = MIXER ? p.dt_bias[work.head] : gate_bias;
        const StepStream<MIXER, GATED> dt(p, work);
        const auto load_scales = [](const char * from) {
            return Quad::at(reinterpret_cast<const float *>(from + SCALES) + lane() * 4);
        };

        Decays<CHUNK> decays(dt.load(work.begin), work.seq.chunk(work.begin).n_token, A, dt_bias);
        auto steps = dt.load(work.begin + 1);
        Readiness<FORM> readiness(launch, work);
        readiness.await_record(work.begin);
        Quad scales = load_scales(record);
        for (int c = work.begin; c < work.end; ++c, record += record_stride) {
            pipeline.await_empty();
            auto & stage = pipeline.stage();
            stage.log_decays.set(decays);
            pipeline.mark_decayed();
            fetch_operands(true, c);
            stage.factors.set(decays, scales.v, scales.v + 2);
            finish_stage();

            const auto current = steps;
            steps = dt.load(c + 2);
            readiness.await_record(c + 1);
            scales = load_scales(next_record(c));
            decays = Decays<CHUNK>(current, work.seq.chunk(c + 1).n_token, A, dt_bias);
        }
        ptx::await_previous_launch(); // so that whatever follows this kernel follows that one too
    }

    SSD_DEVICE void make_masks() {
        Tile gram[OWN_TILES];
        Readiness<FORM> readiness(launch, work);
        int c = work.begin;
        for (; RELAY && c < work.first_output; ++c, record += record_stride) {
            pipeline.await_decayed();
            pipeline.mark_full();
        }
        readiness.await_record(c);
        load_gram(gram, !RELAY || c < work.end ? record : record - record_stride);
        for (; c < work.end; ++c, record += record_stride) {
            pipeline.await_decayed();
            auto & stage = pipeline.stage();
            fetch_operands(false, c);
            Fragment<TERMS> masked[OWN_TILES];
            SSD_UNROLL
            for (int i = 0; i < OWN_TILES; ++i) {
                masked[i] = Fragment<TERMS>(stage.log_decays.mask(gram[i], own_tile(i), i < OWN_DIAGONAL_TILES));
            }
            SSD_UNROLL
            for (int i = 0; i < OWN_TILES; ++i) {
                masked[i].store_operand(stage.masked + index_of(own_tile(i)) * OPERAND_TILE_BYTES, stage.MASKED_BYTES);
            }
            finish_stage();
            readiness.await_record(c + 1);
            load_gram(gram, next_record(c));
        }
    }

  private:
    static_assert(CHUNK_TILES == 4 && HELPER_WARPS == 3);
    static constexpr int OWN_TILES = 5, OWN_DIAGONAL_TILES = 2, RECORDS_AHEAD = 4;

    SSD_DEVICE CausalTile own_tile(int i) const {
        if (i < OWN_DIAGONAL_TILES) {
            return {2 * number + i, 2 * number + i};
        }
        return i == 2 ? CausalTile{2 * number, 2 * number + 1} : CausalTile{i - 3, 2 + number};
    }

    SSD_DEVICE static int index_of(CausalTile tile) { return causal_index<CHUNK_TILES>(tile.source, tile.target); }
    SSD_DEVICE const char * next_record(int c) const { return c + 1 < work.end ? record + record_stride : record; }

    SSD_DEVICE void load_gram(Tile (&gram)[OWN_TILES], const char * from) const {
        constexpr int GRAM = Layout{D_STATE, TERMS}.gram_offset();
        const float * tiles = reinterpret_cast<const float *>(from + GRAM) + lane() * 4;
        SSD_UNROLL
        for (int i = 0; i < 2 * OWN_TILES; ++i) {
            gram[i / 2].set_row(i % 2, Quad::at(tiles + index_of(own_tile(i / 2)) * TILE_SIZE + i % 2 * WARP * 4));
        }
    }

    SSD_DEVICE void fetch_operands(bool is_leader, int c) const {
        constexpr int BYTES = Layout{D_STATE, TERMS}.operand_bytes();
        const uint32_t to = ptx::shared_address(pipeline.stage().B);
        if (FORM == FusedForm::LANES && !launch.shape.bulk_copy) {
#pragma unroll 2
            for (int byte = (number * WARP + lane()) * 16; byte < BYTES; byte += HELPER_THREADS * 16) {
                ptx::copy_async(to + byte, record + byte);
            }
            ptx::copy_commit();
        } else if (is_leader && lane() == 0) {
            // Carrying the state needs only B.
            ptx::copy_bulk(to, record, RELAY && c < work.first_output ? BYTES / 2 : BYTES,
                           SPECIALISED ? pipeline.fetched_barrier() : pipeline.full_barrier());
            if constexpr (SPECIALISED) {
                ptx::barrier_arrive(pipeline.fetched_barrier());
            }
            // A long sequence's records have left L2 by now. Heads take turns to fetch them back.
            if ((RELAY || SPECIALISED) && (work.head ^ c) % 8 == 0 && c + RECORDS_AHEAD < work.end) {
                ptx::prefetch_bulk(record + RECORDS_AHEAD * record_stride, Layout{D_STATE, TERMS}.record_bytes());
            }
        }
    }

    SSD_DEVICE void finish_stage() {
        ptx::copy_wait<0>();
        ptx::proxy_fence_shared();
        pipeline.mark_full();
    }

    const Launch & launch;
    const Work & work;
    Pipeline<D_STATE, TERMS> pipeline;
    const int number;
    const int64_t record_stride;
    const char * record; // of the chunk in hand
};

} // namespace ssd::cuda::fused
