// Products that read the same activations can share their launches, their operands and the norm before them, but only
// if nothing runs between them. So before the nodes get their memory, a later one moves up behind the first.
//
// Tensors have no memory yet, and a node may be empty in one batch and not in the next. So this goes by edges alone.

#include "graph/patterns/products.h"
#include "ops/linear/projection/rule.h"

namespace ssd::linear {
namespace {

using namespace patterns;

constexpr int REACH = 24;         // nodes after a product
constexpr int FUSED_DISTANCE = 3; // within which the host fuses a product with its reader

// One that the host fuses with no other node, so that moving it, or another behind it, breaks nothing.
bool stands_alone(const Nodes & nodes, int position) {
    const Tensor & node = nodes[position];
    const WeightFormat * const format = node.op == nodes.words.mul_mat ? weight_format(node.src[0]->type) : nullptr;
    if (!format || !format->is_quantized() || !has_constant_weights(nodes, node)) {
        return false;
    }
    for (int i = position + 1; i <= lesser(position + FUSED_DISTANCE, nodes.size() - 1); ++i) {
        const Tensor & reader = nodes[i];
        if ((reader.src[0] == &node || reader.src[1] == &node) &&
            (reader.op == nodes.words.glu || reader.op == nodes.words.add || nodes.is(reader, "MUL"))) {
            return false;
        }
    }
    return true;
}

// Returns the position of the last that is then side by side with the product at `first`.
int gather_behind(Graph & graph, const Nodes & nodes, int first) {
    const Tensor & input = nodes.base(*nodes[first].src[1]);
    Tensor ** end = graph.nodes + first + 1;
    const auto move_up = [&](Tensor ** node) { std::rotate(end++, node, node + 1); };
    for (int i = first + 1; i < lesser(int(end - graph.nodes) + REACH, nodes.size()); ++i) {
        const Tensor & node = nodes[i];
        if (node.view_src && !nodes.is_view(node)) {
            break; // edges do not show who sees what it writes in place
        }
        if (nodes.is_view(node) ? &nodes.base(node) == &input
                                : stands_alone(nodes, i) && &nodes.base(*node.src[1]) == &input) {
            move_up(graph.nodes + i);
        }
    }
    return int(end - graph.nodes) - 1;
}

} // namespace

void arrange_products(Graph & graph, const Nodes & nodes) {
    if (settings().host_forks_streams || !projection::leaves_to_skinny(1)) {
        return;
    }
    for (int position = 0; position < nodes.size(); ++position) {
        if (stands_alone(nodes, position) && graph.use_count(&nodes.base(*nodes[position].src[1])) > 1) {
            position = gather_behind(graph, nodes, position);
        }
    }
}

} // namespace ssd::linear
