// The int8 engine's loop over one tile of a dense or a grouped product.
//
// From one barrier to the next, a block multiplies one panel, unpacks the next, and copies later ones. Four warps copy
// raw weights and four copy operands, as each thread's copies complete in order and the rings' depths differ.

#pragma once

#include "matmul/cuda/int8_engine.cuh"

namespace ssd::matmul::int8 {

constexpr int TOKEN_WARPS = 2, CONSUMER_WARPS = ROW_WARPS * TOKEN_WARPS;
constexpr int COPIERS = 4 * WARP; // for each ring
constexpr int MOST_SHARED_BYTES = 99 << 10;

// What a block multiplies.
struct Work {
    Weights weights; // of one matrix
    int first_row;
    unsigned begin, end; // panels. The first begins a span.
    Operands operands;
    int warp_tokens; // that each warp multiplies, a multiple of 8
};

// The lines that a thread copies from: those of every STRIDE-th token from its own on. `Lines` is the first token's
// line, if the others follow it, or a function that gives any token's.
template <class Lines, int TOKENS, int STRIDE> class Sources {
    static constexpr bool IS_GATHERED = !std::is_same_v<Lines, int>;

  public:
    SSD_DEVICE Sources(Lines given, int own, bool is_wanted) {
        if constexpr (IS_GATHERED) {
            SSD_UNROLL
            for (int i = 0; i < TOKENS / STRIDE && is_wanted; ++i) {
                lines[i] = given(own + i * STRIDE);
            }
        } else {
            lines[0] = given + own;
        }
    }

    // Calls copy(tokens past its own, address), for at least those below `n_token`.
    template <int LINE_BYTES, class Copy> SSD_DEVICE void for_each(const char * first, int n_token, Copy copy) const {
        SSD_UNROLL
        for (int i = 0; i < TOKENS / STRIDE; ++i) {
            if (!IS_GATHERED || i == 0 || i * STRIDE < n_token) {
                copy(i * STRIDE, ptx::advance(const_cast<char *>(first), LINE_BYTES, lines[IS_GATHERED * i]) +
                                     !IS_GATHERED * i * STRIDE * LINE_BYTES);
            }
        }
    }

  private:
    int lines[TOKENS / STRIDE] = {};
};

// A tile has up to TOKENS tokens. A warp multiplies CHUNK of them at a time.
template <class Format, int TOKENS, int CHUNK = TOKENS / TOKEN_WARPS> class Loop {
    static constexpr bool HAS_MINIMA = Unpacker<Format>::HAS_MINIMA;

  public:
    // A wide tile's sums fill the registers, so the consumers copy and unpack too. A narrow tile's
    // panels are too short to hide that, so it has as many producers beside them.
    static constexpr bool HAS_PRODUCERS = TOKENS <= BLOCK_ROWS;
    static constexpr int THREADS = CONSUMER_WARPS * WARP + HAS_PRODUCERS * UNPACKERS;
    static_assert(UNPACKERS == CONSUMER_WARPS * WARP && UNPACKERS == 2 * COPIERS);

  private:
    using Engine = int8::Engine<Unpacker<Format>::HAS_HALVES, TOKENS / TOKEN_WARPS, CHUNK>;

    // Shared memory has a ring of operands, and then these.
    static constexpr int N_STAGE = HAS_PRODUCERS ? 3 : 2, CODE_BYTES = TOKENS * PANEL,
                         STAGE_BYTES = CODE_BYTES + TOKENS * SCALE_BYTES;
    static constexpr int UNPACKED = N_STAGE * STAGE_BYTES, MINIMA = UNPACKED + 2 * UNPACKED_BYTES;
    static constexpr int SUMS = MINIMA + HAS_MINIMA * 2 * MINIMA_BYTES, RAW = SUMS + HAS_MINIMA * TOKENS * SUM_BYTES;
    static constexpr int RAW_BYTES = gemm::row_place(BLOCK_ROWS, Loader<Format>::UNITS), SPARE_BYTES = COPIERS * 4;
    static constexpr int N_RAW = lesser((MOST_SHARED_BYTES - SPARE_BYTES - RAW) / RAW_BYTES, 4);
    static_assert(N_RAW >= 2 && N_STAGE <= PANELS && TOKENS % COPIERS == 0);

  public:
    static constexpr int SPARE = RAW + N_RAW * RAW_BYTES, BYTES = SPARE + SPARE_BYTES; // the kernel may use the last
    using Sums = typename Engine::Sums;

    SSD_DEVICE Loop() : shared(dynamic_shared()), role(warp()) {}

    SSD_DEVICE bool is_consumer() const { return !HAS_PRODUCERS || role < CONSUMER_WARPS; }
    SSD_DEVICE bool copies_operands() const { return role >= (THREADS - COPIERS) / WARP; }
    SSD_DEVICE int own_row(int stripe) const { return first_row() + stripe * TILE + 2 * lane_row(); }
    SSD_DEVICE int first_token(const Work & work) const {
        return role / ROW_WARPS * (CHUNK * TOKEN_WARPS == TOKENS ? CHUNK : work.warp_tokens);
    }

    // The block must pass a barrier before it runs again. See Sources for `lines`.
    template <class Lines> SSD_DEVICE void run(Sums & sums, const Work & work, Lines lines) const {
        if constexpr (HAS_PRODUCERS) {
            is_consumer() ? run_as<true, false>(sums, work, lines) : run_as<false, true>(sums, work, lines);
        } else {
            run_as<true, true>(sums, work, lines);
        }
    }

  private:
    SSD_DEVICE int first_row() const { return role % ROW_WARPS * WARP_ROWS; }
    SSD_DEVICE char * unpacked(unsigned panel) const { return shared + UNPACKED + panel % 2 * UNPACKED_BYTES; }
    SSD_DEVICE char * minima(unsigned panel) const { return shared + MINIMA + panel / PANELS % 2 * MINIMA_BYTES; }

    // Producers and consumers meet here from different code, which __syncthreads() does not allow.
    SSD_DEVICE static void meet() { ptx::named_wait(1, THREADS); }

    template <bool CONSUMES, bool PRODUCES, class Lines>
    SSD_DEVICE void run_as(Sums & sums, const Work & work, Lines lines) const {
        const bool has_operands = PRODUCES && copies_operands(), has_weights = PRODUCES && !copies_operands();
        const int thread = threadIdx.x % COPIERS;
        const Sources<Lines, TOKENS, COPIERS / 4> code_lines(lines, thread / 4, has_operands);
        const Sources<Lines, TOKENS, COPIERS> scale_lines(lines, thread, has_operands);
        if (has_operands) {
#pragma unroll 1
            for (int i = 0; i < N_STAGE - 1; ++i) {
                copy_operands(work, work.begin + i, i, code_lines, scale_lines);
            }
        } else if (has_weights) {
#pragma unroll 1
            for (int i = 0; i < N_RAW; ++i) {
                copy_weights(work, work.begin / 2 + i, i);
            }
            ptx::copy_wait<N_RAW - 1>();
        }
        meet();
        // Past the last panel, these unpack what a stage happens to hold, which no one reads.
        const auto decode = [&](unsigned panel, int raw) {
            return Unpacker<Format>(shared + RAW + raw * RAW_BYTES, work.weights, work.first_row, panel);
        };
        const auto store = [&](const Unpacker<Format> & next) { next.store(unpacked(next.panel), minima(next.panel)); };
        if constexpr (PRODUCES) {
            store(decode(work.begin, 0));
        }

        // With code of its own for each of a step's panels, ptxas spills sums.
#pragma unroll 1
        for (unsigned panel = work.begin, stage = 0, raw = 0; panel < work.end; ++panel) {
            const bool renews_weights = has_weights && panel % 2; // the step's last panel is unpacked
            if (has_operands) {
                ptx::copy_wait<N_STAGE - 2>();
            } else if (renews_weights) {
                ptx::copy_wait<N_RAW - 2>();
            }
            meet();
            const unsigned spent = raw;
            raw = panel % 2 ? (raw + 1 == N_RAW ? 0 : raw + 1) : raw;
            // Where consumers copy, each scheduler has one that multiplies while its other one copies.
            if (has_operands) {
                copy_operands(work, panel + N_STAGE - 1, stage == 0 ? N_STAGE - 1 : stage - 1, code_lines, scale_lines);
            } else if (renews_weights && !CONSUMES) {
                copy_weights(work, panel / 2 + N_RAW, spent);
            }
            if constexpr (!CONSUMES) {
                store(decode(panel + 1, raw));
            } else if constexpr (!PRODUCES) {
                multiply(sums, work, panel, stage, [] {});
            } else {
                const Unpacker<Format> next = decode(panel + 1, raw);
                multiply(sums, work, panel, stage, [&] { store(next); });
                if (renews_weights) {
                    copy_weights(work, panel / 2 + N_RAW, spent);
                }
            }
            stage = stage + 1 == N_STAGE ? 0 : stage + 1;
        }
    }

    template <class CodeLines, class ScaleLines>
    SSD_DEVICE void copy_operands(const Work & work, unsigned panel, int stage, const CodeLines & code_lines,
                                  const ScaleLines & scale_lines) const {
        const Operands & o = work.operands;
        const int thread = threadIdx.x % COPIERS, n_token = TOKEN_WARPS * work.warp_tokens;
        const uint32_t base = ptx::shared_address(shared), to = base + stage * STAGE_BYTES;
        if (panel < work.end) {
            code_lines.template for_each<PANEL>(
                ptx::advance(o.data, o.codes(panel) + thread % 4 * 16), n_token, [&](int token, const char * from) {
                    ptx::copy_async(to + code_place(thread / 4, thread % 4) + token * PANEL, from);
                });
            scale_lines.template for_each<SCALE_BYTES>(
                ptx::advance(o.data, o.scales(panel)), n_token, [&](int token, const char * from) {
                    ptx::copy_few_async<SCALE_BYTES>(to + CODE_BYTES + (token + thread) * SCALE_BYTES, from);
                });
            if (HAS_MINIMA && panel % PANELS == PANELS - 1) {
                scale_lines.template for_each<SUM_BYTES>(
                    ptx::advance(o.data, o.sums(panel)), n_token, [&](int token, const char * from) {
                        ptx::copy_async(base + SUMS + (token + thread) * SUM_BYTES, from);
                    });
            }
        }
        ptx::copy_commit();
    }

    SSD_DEVICE void copy_weights(const Work & work, unsigned step, int stage) const {
        if (2 * step < work.end) {
            Loader<Format>::template load_rows<BLOCK_ROWS, COPIERS>(
                ptx::shared_address(shared) + RAW + stage * RAW_BYTES, work.weights, work.first_row,
                threadIdx.x % COPIERS, step);
        }
        ptx::copy_commit();
    }

    template <class Meanwhile>
    SSD_DEVICE void multiply(Sums & sums, const Work & work, unsigned panel, int stage, Meanwhile meanwhile) const {
        const char * const operands = shared + stage * STAGE_BYTES;
        const int first = first_token(work);
        engine.multiply(sums, unpacked(panel) + first_row() * ROW_BYTES, operands + first * PANEL,
                        operands + CODE_BYTES + first * SCALE_BYTES, work.warp_tokens, meanwhile);
        if (HAS_MINIMA && panel % PANELS == PANELS - 1) {
            Engine::subtract_minima(sums, minima(panel) + first_row() * SUM_BYTES, shared + SUMS + first * SUM_BYTES,
                                    work.warp_tokens);
        }
    }

    char * const shared;
    const int role;
    const Engine engine;
};

} // namespace ssd::matmul::int8
