// The choice of a token from a row of logits: their top k, and then a short program on those few values.

#pragma once

#include <cstdint>
#include <cstring>

namespace ssd::sampler {

constexpr int MOST_KEPT = 128, MOST_ROWS = 32, MOST_RESULTS = 6;

// A register has up to MOST_KEPT floats or integers, and is written once. Instruction i writes FIRST_COMPUTED + i.
enum Register : uint8_t { KEPT_IDS, KEPT_LOGITS, SCALAR, FIRST_COMPUTED, N_REGISTER = 64 };

// Each is ggml's op of that name, on one row.
enum class Op : uint8_t {
    GET_ROWS, // a[b]
    SET_ROWS, // a, with c[0] at b[0]
    ARGSORT,  // descending
    ARGMAX,
    SOFT_MAX,
    CUMSUM,
    SUM,
    SCALE, // a x + y
    CLAMP, // between x and y
    STEP,
    LOG,
    ADD,
    SUB,
    TO_I32,
};

struct Instruction {
    Op op;
    uint8_t a, b, c; // registers
    uint8_t length, a_length, b_length, unused;
    float x, y;
};

struct Result {
    uint8_t from, length;
};

// What the rows of one launch share. It has no padding, and what is not in use is zero.
struct Program {
    int n_logit, n_kept, n_bias, n_instruction, n_result;
    Result results[MOST_RESULTS];
    Instruction instructions[N_REGISTER - FIRST_COMPUTED];

    bool operator==(const Program & other) const { return std::memcmp(this, &other, sizeof other) == 0; }
};

struct Row {
    const float * logits;     // [n_logit]
    const float * biases;     // [n_bias], which are added to the logits of
    const int32_t * bias_ids; // [n_bias]
    const float * scalar;     // such as a random number; or NULL
    void * results[MOST_RESULTS];
};

struct Problem {
    Program program;
    int n_row;
    Row rows[MOST_ROWS];
};

static_assert(sizeof(Problem) <= 4000, "a kernel's parameters have 4 KiB");

} // namespace ssd::sampler
