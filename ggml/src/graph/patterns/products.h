// MUL_MAT and MUL_MAT_ID nodes, as the rules for dense and for grouped products read them.

#pragma once

#include "graph/rule.h"
#include "matmul/kernels.h"

namespace ssd::patterns {

using namespace graph;

constexpr int DECODE_TOKENS = 8; // up to here the host multiplies each token by itself

enum Parameter { SUM_PRECISION, HINT, WEIGHT_PRECISION, ACTIVATION_PRECISION, PARAMETERS };

// ggml's ranks of precision.
enum Precision { ANY = 0, AS_F32 = 10, AS_BF16 = 15, AS_F16 = 20, AS_Q8 = 30, AS_Q4 = 40 };

constexpr const char * UNKNOWN_PARAMETERS = "it has parameters that the kernels do not know";
constexpr const char * NO_KERNEL = "there is no kernel for its type of weights";

struct ProductStep {
    matmul::Problem problem;
    matmul::Plan plan;
    bool is_prepared = false;                // see matmul::multiply()
    const Tensor * cached_operand = nullptr; // the activations, if it leaves all of them encoded in scratch
    bool finds_operand = false;              // the step before has left those there

    void run(const Resources & r) const { multiply(problem, plan, is_prepared || finds_operand, context_of(r)); }

    static matmul::Context context_of(const Resources & r) { return {r.scratch, r.ticket, r.ordinal, r.stream}; }
};

// Those of matmul::plan_together().
struct ProductsStep {
    std::vector<matmul::Problem> problems;
    std::vector<matmul::Plan> plans;

    void run(const Resources & r) const { multiply(problems, plans, ProductStep::context_of(r)); }
};

// Microseconds that a matvec saves for each megabyte of weights, by llama-bench on an H100 with Llama-8B and Qwen 27B.
constexpr double MATVEC_SAVING = 0.18;
constexpr double LAUNCH_SAVING = 1.75; // and for each small launch of the host's that a take folds in

inline double megabytes_of(const matmul::Weights & w) { return double(w.bytes()) / 1e6; }

// The tokens that the node multiplies by one matrix, or 0 if it does anything else.
int64_t tokens_of_product(const Nodes & nodes, const Tensor & node);

// Whether the node lets its activations be rounded that far.
inline bool allows_activations(const Tensor & node, Precision precision) {
    const int least = node.op_params[ACTIVATION_PRECISION];
    return least == ANY || least >= precision;
}

// The weights, whose type is known, and the result. It has no activations or codebook yet. Throws a Mismatch.
matmul::Problem bare_product(const Tensor & node);

// Throws an Error if it cannot be put on the device.
void add_codebook(const Survey & survey, matmul::Weights & weights);

// Why operands of this type would not give the node the precision that it or the user asks for, or NULL.
const char * why_too_precise(const Tensor & node, const WeightFormat & format, WeightType operands);

// The everyday reasons to keep the node from the kernels for generation, or NULL.
const char * why_not_skinny(const Tensor & node, bool may_be_exact = false);

// Those kernels read weights while earlier launches run, so they must be no node's result, and no part of a cache.
inline bool has_constant_weights(const Nodes & nodes, const Tensor & node) {
    return node.src[0]->op == nodes.words.none && !node.src[0]->view_src;
}

// The host's cache of experts is a view of a buffer of weights. It is filled between graphs, never by a node.
inline bool has_cached_experts(const Nodes & nodes, const Tensor & node) {
    const Tensor & w = *node.src[0];
    return w.op == nodes.words.view && w.src[0] == w.view_src && w.view_src->op == nodes.words.none && w.buffer &&
           nodes.words.buffer_usage(w.buffer) == WEIGHTS_USAGE;
}

} // namespace ssd::patterns
