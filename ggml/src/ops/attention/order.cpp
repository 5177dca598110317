// llama.cpp norms and rotates q before it makes k and v. Those nodes move behind the last of the three products, which
// can then share their activations and the norm before them.

#include "ops/attention/layer.h"
#include "ops/attention/node.h"

namespace ssd::attention {
namespace {

using namespace graph;

constexpr int REACH = 64; // nodes before the attention

void arrange_layer(Graph & graph, const Nodes & nodes, int position) {
    const Tensor & node = nodes[position];
    Tensor **const at = graph.nodes + position, **const from = at - lesser(position, REACH);
    const Tensor * const cache = node.src[K]->view_src;
    Tensor ** const end =
        std::find_if(from, at, [&](Tensor * t) { return cache && t->view_src == cache && nodes.is(*t, "SET_ROWS"); });
    if (end == at) {
        return;
    }
    std::vector<const Tensor *> late{Chain(nodes, *node.src[Q]).first(), Chain(nodes, *(*end)->src[0]).first()};
    const auto is_late = [&](const Tensor * t) { return t && std::count(late.begin(), late.end(), t); };
    Tensor ** const first = std::find_if(from, end, is_late);
    for (Tensor ** t = first; t != end; ++t) {
        if ((*t)->view_src && !nodes.is_view(**t)) {
            return; // edges do not show who sees what it writes in place
        }
        if (std::any_of((*t)->src, std::end((*t)->src), is_late)) {
            late.push_back(*t);
        }
    }
    std::stable_partition(first, end, [&](const Tensor * t) { return !is_late(t); });
}

} // namespace

void arrange_layers(Graph & graph, const Nodes & nodes) {
    if (settings().host_forks_streams || (decode_setting() == "off" && prefill_setting() == "off")) {
        return;
    }
    const int op = nodes.words.number_of("FLASH_ATTN_EXT");
    for (int position = 0; position < nodes.size(); ++position) {
        if (nodes[position].op == op) {
            arrange_layer(graph, nodes, position);
        }
    }
}

} // namespace ssd::attention
