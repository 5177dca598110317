// Where the host's scheduler would run each node of a graph, if a part of the model stayed on the CPU. It is a model of
// that scheduler, for a card that is only described.

#pragma once

#include "graph/nodes.h"

#include <string>
#include <vector>

namespace ssd::host {

// llama.cpp's flags.
struct Placement {
    int n_gpu_layer = -1; // -ngl, which counts the output as a layer; negative for all
    int n_cpu_moe = 0;    // -ncmoe
    bool offloads = true; // a batch's ops go to the card even if their weights are on the CPU

    // From the three numbers in GGML_SSD_EXPLAIN_PLACEMENT. It throws an Error for other text.
    static Placement parse(const std::string & text);
};

// Nodes that one backend gets as a graph.
struct Split {
    int first, n_node;
    bool is_on_gpu;
    const graph::Tensor * uploaded; // the weights that the host copies to the card first, or null
};

std::vector<Split> splits_of(const graph::Nodes & nodes, const Placement & placement);

} // namespace ssd::host
