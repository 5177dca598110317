// An expert that every token uses, as dense products whose results stay in scratch:
//
//     result = down(function(gate x, up x)) [sigmoid(token_gate . x)]

#pragma once

#include "matmul/kernels.h"
#include "runtime/scratch.h"

namespace ssd::moe {

// Stands for scratch in a plan, which needs only to tell addresses apart.
inline char * const PLANNED_MEMORY = reinterpret_cast<char *>(uintptr_t(SCRATCH_ALIGNMENT));

// The down product's activations, which are the results of the stages before it: up, or the gate and up.
matmul::Activations hidden_rows(const std::vector<matmul::Problem> & stages, int n_row, const float * first,
                                const float * second);

struct SharedExpert {
    // Up and down, with a squared ReLU between; or the gate, up and down. Each has only its weights and its GLU. It is
    // empty where there is no such expert.
    std::vector<matmul::Problem> stages;
    const float * token_gate = nullptr; // [n_column], or NULL

    explicit operator bool() const { return !stages.empty(); }

    int64_t bytes() const {
        int64_t all = 0;
        for (const matmul::Problem & stage : stages) {
            all += stage.weights.bytes();
        }
        return all;
    }
};

// With their results in the `bytes` from `memory` on.
struct SharedProducts {
    SharedProducts(const SharedExpert & expert, const matmul::Activations & x, char * memory);

    std::vector<matmul::Problem> ups; // the stages before the last
    matmul::Problem down;
    int64_t bytes;

    // Before `down`, any token gate needs one of these: a launch, a product for a matvec, or the encoding of a prompt's
    // first product. The last two amend `down`.
    void launch_token_gate(const Link & link, const matmul::Context & context) const;
    matmul::Problem token_gate_as_product();
    void fold_token_gate();

  private:
    const float * token_gate;
    float * logits;
};

} // namespace ssd::moe
