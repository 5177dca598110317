// A FLASH_ATTN_EXT node with its *neighbours*: its preparation, and any gate on its output.
//
//     RMS_NORM, MUL, ROPE of q and of k      each where the model has it
//     SET_ROWS of K and of V
//     FLASH_ATTN_EXT
//     CONT, SIGMOID, MUL                     the gate

#pragma once

#include "graph/rule.h"
#include "ops/attention/preparation.h"
#include "ops/attention/problem.h"

namespace ssd::attention {

// The nodes that make the q, k or v of the new tokens. This goes by edges alone, as tensors may have no memory yet.
struct Chain {
    const graph::Tensor *norm = nullptr, *weighted = nullptr, *rope = nullptr;
    const graph::Tensor * result; // behind any views

    Chain(const graph::Nodes & nodes, const graph::Tensor & operand);

    const graph::Tensor * first() const { return norm ? norm : rope; }
};

class Layer {
  public:
    // Or else why the node at `position`, which has this problem, has to be taken alone.
    static std::variant<Layer, const char *> around(const graph::Nodes & nodes, int position,
                                                    const AttentionProblem & problem);

    AttentionProblem problem; // with any gate, and its output
    Preparation preparation{};
    int last; // the position of the one step

    // Takes in the gate after the node. Returns whether it has one.
    bool add_gate();

    // The launch that writes the output reads none of the sources. If it `merges` splits, it reads no keys either.
    graph::Claim claim(bool merges) const;

    int count_host_launches() const; // for the neighbours, after its own fusions
    std::string describe() const;

  private:
    Layer(const graph::Nodes & nodes, int position, const AttentionProblem & problem)
        : problem(problem), last(position), nodes(nodes), position(position) {}

    const char * find_store(int which);
    const char * find_source(int which, const graph::Tensor & operand);
    bool is_settled() const;

    const graph::Nodes & nodes;
    const int position;
    int stores[2] = {};
    struct {
        const graph::Tensor * input;
        int read_at; // by the host
    } sources[3] = {};
    const graph::Tensor *rope = nullptr, *gate = nullptr;
    std::vector<int> hidden;
};

// A rule's verdict on the node at `position`, with the layer around it or with NULL.
using Taker = graph::Verdict (*)(const graph::Survey &, int position, const AttentionProblem &, const Layer *);

// The take of the whole layer, or else of all but its gate, or else the verdict on the node alone. The line in the log
// then says why.
graph::Verdict take_layer(const graph::Survey & survey, int position, const AttentionProblem & problem,
                          Taker take_with);

} // namespace ssd::attention
