// The sizes and memory layouts on which the scan's plans and kernels agree.

#pragma once

#include "arch/tile_size.h"
#include "ops/mamba2/scan/plan.h"
#include "runtime/scratch.h"

namespace ssd {

SSD_ANYWHERE constexpr int causal_tiles(int chunk) { return chunk / TILE * (chunk / TILE + 1) / 2; }

// A mixer's scratch starts with the staged history.
inline int64_t history_bytes(const ScanProblem & p) {
    return p.is_mixer() ? round_up(int64_t(p.n_seq) * p.n_channel() * CONV_HISTORY * 4, SCRATCH_ALIGNMENT) : 0;
}

namespace fused {

constexpr int CHUNK = 64;
constexpr int MAX_COMPUTE_WARPS = 5; // a head of 80 channels; with the helpers, each thread still gets 255 registers
constexpr int HELPER_WARPS = 3;
constexpr int GROUP_WARPS = 4; // that issue a wgmma together
constexpr int MAX_STAGES = 3;

// Strict precision and wgmma both hold more operands in registers than a larger state leaves room for.
constexpr bool has_strict(int d_state) { return d_state <= 128; }

// Of a relay's chunks, the first block runs this many.
SSD_ANYWHERE constexpr int first_leg(int n_chunk) { return (2 * n_chunk + 2) / 3; }
SSD_ANYWHERE constexpr int legs(FusedForm form) { return form == FusedForm::RELAY ? 2 : 1; }

// Code for what a form never meets would crowd its loops out of the instruction cache.
SSD_ANYWHERE constexpr bool needs_plain_rows(FusedForm form) { return form != FusedForm::LANES; }
SSD_ANYWHERE constexpr bool allows_preparers(FusedForm form) {
    return form != FusedForm::RELAY && form != FusedForm::SPECIALISED;
}

// The preparing kernel's items are pieces of a mixer's history, with a channel for each thread, and then the records.
constexpr int PREPARE_THREADS = 256;

inline int history_items(const ScanProblem & p) {
    return p.is_mixer() ? int(ceil_div(int64_t(p.n_seq) * p.n_channel(), PREPARE_THREADS)) : 0;
}
inline int64_t flag_bytes(const ScanProblem & p, int n_chunk) {
    return 4 * (history_items(p) + int64_t(n_chunk) * p.n_group);
}

// What 16 channels need of shared memory, besides the stages. It starts with a mixer's constants.
constexpr int CONSTANT_BYTES = 384;

// A chunk of x or z, as lanes copy it.
constexpr int FOUR_ROWS_BYTES = 4 * TILE * 4 + 32;
constexpr int INPUT_BYTES = (1 + CHUNK / 4) * FOUR_ROWS_BYTES;

// What a token warp gives its state warp for a chunk: its part of y, v in F16, and four factors for each lane.
constexpr int EXCHANGE_BYTES = CHUNK * TILE * (4 + 2) + 32 * 16, EXCHANGE_SLOTS = 2;

// As TMA moves them: slots of x, with z in a mixer, and then one tile of y.
struct TmaTiles {
    static constexpr int ROW_BYTES = TILE * 4, BYTES = CHUNK * ROW_BYTES;
    static constexpr int ALIGNMENT = 512; // the period of TMA's permutation

    bool is_mixer;

    SSD_ANYWHERE constexpr int n_slot() const { return is_mixer ? 2 : 3; }
    SSD_ANYWHERE constexpr int lead() const { return is_mixer ? CONV_WIDTH : 0; } // rows of x before the chunk
    SSD_ANYWHERE constexpr int x_bytes() const { return BYTES + (is_mixer ? ALIGNMENT : 0); }
    SSD_ANYWHERE constexpr int slot_bytes() const { return x_bytes() + (is_mixer ? BYTES : 0); }
};

SSD_ANYWHERE constexpr int channel_bytes(FusedForm form, bool is_mixer) {
    const TmaTiles tiles{is_mixer};
    return form == FusedForm::TMA ? TmaTiles::ALIGNMENT + tiles.n_slot() * tiles.slot_bytes() + TmaTiles::BYTES
           : form == FusedForm::SPECIALISED ? CONSTANT_BYTES + 3 * INPUT_BYTES + EXCHANGE_SLOTS * EXCHANGE_BYTES
                                            : CONSTANT_BYTES + 2 * INPUT_BYTES;
}

// `n_term` is the number of F16 values whose sum is an operand: 1, or 2 in strict precision.
struct Layout {
    int d_state;
    int n_term;

    // Scratch holds one record for each chunk and group: B and C in F16, C B^T, and the scales of B and C.
    SSD_ANYWHERE constexpr int matrix_bytes() const { return CHUNK * d_state * 2; }
    SSD_ANYWHERE constexpr int operand_bytes() const { return 2 * n_term * matrix_bytes(); }
    SSD_ANYWHERE constexpr int gram_offset() const { return operand_bytes(); }
    SSD_ANYWHERE constexpr int scales_offset() const { return gram_offset() + causal_tiles(CHUNK) * TILE_SIZE * 4; }
    SSD_ANYWHERE constexpr int record_bytes() const { return scales_offset() + 2 * CHUNK * 4; }

    // Shared memory holds the barriers; stages of B, C, one head's masked matrix, factors and log-decays; and the
    // channels' bytes.
    SSD_ANYWHERE constexpr int masked_bytes() const { return causal_tiles(CHUNK) * TILE_SIZE * 2; }
    SSD_ANYWHERE constexpr int factors_offset() const { return operand_bytes() + n_term * masked_bytes(); }
    SSD_ANYWHERE constexpr int stage_bytes() const { return factors_offset() + 6 * CHUNK * 4; }
    SSD_ANYWHERE static constexpr int control_bytes() { return 128; }
    SSD_ANYWHERE constexpr int channels_offset(int n_stage) const {
        return round_up(control_bytes() + n_stage * stage_bytes(), TmaTiles::ALIGNMENT);
    }
};

} // namespace fused

namespace gemm {

constexpr int CHUNK = 128;
constexpr int64_t CUBLAS_WORKSPACE_BYTES = 1 << 20;

// Offsets into scratch, for a segment of `n_chunk` chunks. Rows are padded with zeros to whole tiles.
struct Layout {
    Layout(const ScanProblem & problem, int n_term, int n_chunk)
        : d_state(round_up(problem.d_state, TILE)), head_dim(round_up(problem.head_dim, TILE)) {
        const int64_t group_rows = int64_t(n_chunk) * problem.n_group * CHUNK;
        const int64_t heads = int64_t(n_chunk) * problem.n_head;
        const int64_t channels = heads * head_dim;
        term_size = channels * greater(CHUNK, d_state);

        ScratchCursor cursor;
        workspace = cursor.take(CUBLAS_WORKSPACE_BYTES);
        B = cursor.take(group_rows * 3 * d_state * 2);
        C = cursor.take(group_rows * 3 * d_state * 2);
        B_scales = cursor.take(group_rows * 4);
        C_scales = cursor.take(group_rows * 4);
        gram = cursor.take(group_rows * CHUNK * 4);
        decays = cursor.take(heads * 4);
        input_bounds = cursor.take(channels * 4);
        state_scales = cursor.take(channels * 4);
        operand = cursor.take(n_term * term_size * 2);
        product = cursor.take(term_size * 4);
        bytes = cursor.size();
    }

    int d_state, head_dim; // padded
    int64_t term_size;     // elements of `product`, and of each term of `operand`

    int64_t workspace;
    int64_t B;                  // F16 [chunk][group][token][high, low, high][d_state]
    int64_t C;                  // F16 [chunk][group][token][high, high, low][d_state]
    int64_t B_scales, C_scales; // F32 [chunk][group][token]
    int64_t gram;               // F32 [chunk][group][token][token]
    int64_t decays;             // F32 [chunk][head], over the whole chunk
    int64_t input_bounds;       // F32 [chunk][head][channel]
    int64_t state_scales;       // F32 [chunk][head][channel]
    int64_t operand;            // F16 [term][chunk][head][channel][token], then [term][chunk][head][channel][d_state]
    int64_t product;            // F32 [chunk][head][channel][d_state], then [chunk][head][channel][token]
    int64_t bytes;
};

} // namespace gemm

namespace cpu {

constexpr int CHUNK = 32;
constexpr int MAX_HEADS = 8; // that share one C B^T; their states take 320 kB at 80 x 128, which an L2 cache holds
constexpr int PADDING = 16;  // floats in the widest vector

// Offsets into one thread's scratch. Everything is F32.
struct Layout {
    explicit Layout(const ScanProblem & problem)
        : d_state(round_up(problem.d_state, PADDING)), head_dim(round_up(problem.head_dim, PADDING)) {
        ScratchCursor cursor;
        const auto matrix = [&](int64_t rows, int64_t columns) { return cursor.take(rows * columns * 4); };
        states = matrix(int64_t(lesser(MAX_HEADS, problem.heads_per_group())) * d_state, head_dim);
        B = matrix(CHUNK, d_state);
        B_transposed = matrix(d_state, CHUNK);
        C = matrix(CHUNK, d_state);
        gram = matrix(CHUNK, CHUNK);
        masked = matrix(CHUNK, CHUNK);
        x = matrix(CHUNK, head_dim);
        u = matrix(CHUNK, head_dim);
        y = matrix(CHUNK, head_dim);
        bytes = cursor.size();
    }

    int d_state, head_dim; // padded
    int64_t states, B, B_transposed, C, gram, masked, x, u, y, bytes;
};

} // namespace cpu

} // namespace ssd
