// llama.cpp gathers the next mixer's history between a routed block's sum and its shared expert, and its allocator may
// then give that the memory of the router's choice, which the block still needs. So the shared expert and the sums
// after it move up behind the routed sum.
//
// Tensors have no memory yet, and a node may be empty in one batch and not in the next. So this goes by edges alone.

#include "graph/patterns/order.h"
#include "ops/moe/experts/rule.h"
#include "runtime/arithmetic.h"
#include "runtime/settings.h"

#include <algorithm>

namespace ssd::moe {
namespace {

using namespace graph;
using patterns::Stretch;

constexpr int REACH = 64; // nodes between the routed sum and the sum with the shared expert

enum Rank { BLOCK, REST };

// Whether it is the sum over a routed block's slots, which are views of one node.
bool is_routed_sum(const Nodes & nodes, const Tensor & node) {
    if (node.op != nodes.words.add || !nodes.is_view(*node.src[1])) {
        return false;
    }
    const Tensor * slots = &nodes.base(*node.src[1]);
    while (nodes.is(*slots, "MUL") || nodes.is(*slots, "ADD_ID")) {
        slots = slots->src[0];
    }
    return nodes.is(*slots, "MUL_MAT_ID");
}

void arrange_block(Graph & graph, const Nodes & nodes, int at_both, const Tensor * sum) {
    Tensor **const both = graph.nodes + at_both, **const at_sum = std::find(both - lesser(at_both, REACH), both, sum);
    if (at_sum == both) {
        return;
    }
    Tensor ** end = both + 1;
    while (end != graph.nodes + graph.n_node && (nodes.is(**end, "ADD") || nodes.is(**end, "SCALE")) &&
           ((*end)->src[0] == end[-1] || (*end)->src[1] == end[-1])) {
        ++end;
    }
    Stretch stretch(at_sum + 1, end, REST);
    stretch.ranks[stretch.size() - 1] = BLOCK;
    stretch.hoist_operands(REST);
    stretch.sort(nodes);
}

} // namespace

void arrange_blocks(Graph & graph, const Nodes & nodes) {
    if (settings().host_forks_streams || !experts::leaves_to_skinny(1)) {
        return;
    }
    for (int position = 0; position < nodes.size(); ++position) {
        const Tensor & node = nodes[position];
        for (const int own : {0, 1}) {
            if (node.op == nodes.words.add && is_routed_sum(nodes, *node.src[own]) &&
                (nodes.is(*node.src[1 - own], "MUL_MAT") || nodes.is(*node.src[1 - own], "MUL"))) {
                arrange_block(graph, nodes, position, node.src[own]);
            }
        }
    }
}

} // namespace ssd::moe
