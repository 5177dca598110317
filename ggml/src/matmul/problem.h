// Weights times activations, dense or grouped, for any number of tokens:
//
//     dense     sum[token]      = scales[0] (x[token] weights^T) + biases[0]
//     grouped   raw[assignment] = output(scales[e] (x[assignment] weights[e]^T) + biases[e])
//               sum[token]      = the sum over its assignments, in order, of raw times the router's weight
//     both      out             = (sum + residual) factor + second_residual
//
// x is the prologue of the activations. An *assignment* is one token's use of one expert e, and its number is
// token * n_used + slot. Strides count elements.

#pragma once

#include "runtime/arithmetic.h"
#include "weights/types.h"

#include <cmath>

namespace ssd::matmul {

constexpr int MAX_COLUMNS = 32768; // a token's activations must fit one block's registers
constexpr int NORM_SEGMENT = 128;  // a grouped norm's length is a multiple of this

struct Weights {
    const char * data; // [n_expert][n_row][n_column], with no gaps between rows
    WeightType type;
    int n_row, n_column;
    int64_t row_bytes, expert_bytes;
    const void * codebook; // for the types that have one

    const WeightFormat & format() const { return *weight_format(int(type)); }
    int64_t bytes() const { return n_row * row_bytes; } // of one expert
};

inline Weights f32_weights(const float * data, int n_row, int n_column) {
    return {reinterpret_cast<const char *>(data), WeightType::F32, n_row, n_column, int64_t(4) * n_column, 0, nullptr};
}

// GLU is any gated linear unit. SWIGLU is the commonest, and has shorter code.
enum class Prologue { NONE, NORM, SQUARED_RELU, SWIGLU, GLU };
constexpr const char * PROLOGUE_WORDS[] = {"", ", after a norm", ", after a squared ReLU", ", after a gate",
                                           ", after a gate"};

// glu(gate, up) = g sigmoid(slope g + cubic g^3) (u + offset), where g = min(gate, limit) and u = clamp(up, limit).
struct Glu {
    float slope = 1, cubic = 0, limit = INFINITY, offset = 0;

    SSD_ANYWHERE bool is_swiglu() const { return slope == 1 && cubic == 0 && limit == INFINITY && offset == 0; }
    Prologue prologue() const { return is_swiglu() ? Prologue::SWIGLU : Prologue::GLU; }
};

// Rows of F32, each aligned to 16 bytes. A prompt's grouped product needs only 8, and has no prologue.
struct Activations {
    const float * data; // [n_token][n_slot][n_column]
    int64_t stride;     // of a token
    int n_token, n_column;

    Prologue prologue = Prologue::NONE;
    const float * factor = nullptr; // NORM: [n_column] weights. A GLU: its `up`, [n_token][n_column]
    int64_t factor_stride = 0;
    int norm_length = 0; // n_column, or a part of it
    float epsilon = 0;

    int n_slot = 1; // or n_used, in a prompt's grouped product
    int64_t slot_stride = 0;

    bool is_handed_over = false; // the product before has left this one's operands in the memory of `data`

    Glu glu = {};

    // A dense product multiplies each token by the sigmoid of one of these, unless it is NULL.
    const float * token_gates = nullptr;
    int64_t token_gate_stride = 0;

    // As a prompt's dense product encodes its tokens, it writes their products with this row, unless it is NULL.
    const float * gate_weights = nullptr; // [n_column], aligned to 16 bytes
    float * gate_logits = nullptr;        // [n_token]

    bool is_gated() const { return prologue >= Prologue::SWIGLU; }
};

enum class Gating { NONE, SIGMOID, SOFTMAX };

// How a router gets from a token's logits to its experts and their weights:
//
//     scores  = gating(logits)
//     order   = the experts by scores + choice_bias, the best first, and of two equal ones the lower
//     chosen  = the first n_used experts' scores, or their softmax
//     weights = scale chosen / max(sum(chosen) + sum_offset, least_sum), or with no division
struct Choice {
    const float * choice_bias; // [n_expert], or NULL
    Gating gating;
    bool has_softmax_of_chosen, divides;
    float sum_offset, least_sum, scale;
};

struct Routing {
    const int32_t * ids; // [n_token][n_used], or NULL for a dense product. An id outside [0, n_expert) gives zeros.
    int64_t stride;
    int n_token, n_used, n_expert;
    const float * weights = nullptr; // the router's, [n_assignment]; or NULL

    // In place of the ids and weights, a matvec can take the logits, [n_token][n_expert], and choose by itself.
    const float * logits = nullptr;
    Choice choice = {};

    SSD_ANYWHERE int n_assignment() const { return n_token * n_used; }
};

// What a prompt's product writes. The last three are *handed over*: they are the next product's operands.
enum class Output {
    F32,
    BF16, // only of rows that are summed
    SQUARED_RELU,
    GATE,  // a GLU's function of its gate
    GATED, // its function of `up`, times the operands that are there
};

// Rows have no gaps. Every pointer but the first two may be NULL.
struct Epilogue {
    float * raw; // [n_output][n_row], aligned to 16 bytes. It is free to hold the product before its sums.
    float * out; // the same memory, or apart from it

    const float * scales = nullptr; // [n_expert]
    const float * biases = nullptr; // [n_expert][n_row]
    int64_t bias_stride = 0;

    // Each is `out` itself or apart from it, and always apart from `raw`. A grouped product has them only if it is
    // summed.
    const float *residual = nullptr, *second_residual = nullptr;
    float factor = 1;

    Output output = Output::F32;
    bool is_summed = false; // over each token's assignments. Otherwise `out` has a row for each.
    Glu glu = {};

    SSD_ANYWHERE bool hands_over() const { return output >= Output::SQUARED_RELU; }
};

// A copy of the routing, which experts in generation must have. The launch before the block may be its router, so the
// block's first launch waits for that to end. Later ones read the copy: the host may put their result over the
// original. With logits there is no copy, and later launches choose again.
struct RoutingSnapshot {
    int32_t * ids; // [n_assignment], as is the next
    float * weights;
    bool is_due; // this product is the block's first, and takes it
};

struct Problem {
    Weights weights;
    Activations activations;
    Epilogue epilogue;
    Routing routing = {};
    RoutingSnapshot snapshot = {};

    // A *paired* product has a second matrix like `weights`, and out = epilogue.glu(x weights^T, x up_weights^T).
    const char * up_weights = nullptr;

    SSD_ANYWHERE bool is_paired() const { return up_weights != nullptr; }
    SSD_ANYWHERE bool is_grouped() const { return routing.n_used > 0; }
    int n_token() const { return is_grouped() ? routing.n_token : activations.n_token; }
    int n_output() const { return is_grouped() ? routing.n_assignment() : activations.n_token; }
    int n_sharing() const { return n_output() / (activations.n_token * activations.n_slot); } // outputs of one row of x
};

} // namespace ssd::matmul
