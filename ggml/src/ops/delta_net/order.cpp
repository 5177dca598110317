// llama.cpp makes each of a mixer's inputs just before its first use, and its allocator then gives a later one the
// memory of an earlier one. One step needs them all at once, so the nodes are reordered before they get their memory:
//
//     the products for qkv, z, alpha and beta     which can then share their activations
//     the fills and gathers of both caches        which the host keeps in a step that moves rows
//     the rest of the mixer

#include "graph/patterns/order.h"
#include "ops/delta_net/choice.h"
#include "ops/delta_net/pattern.h"
#include "runtime/settings.h"

#include <optional>

namespace ssd::delta_net {
namespace {

using patterns::Stretch;

constexpr int REACH = 256; // nodes on either side of the recurrence

constexpr int N_INPUT = 6, CACHES = N_INPUT, REST = CACHES + 1; // ranks. An input's own is its index.

// Tensors have no memory yet, and a node may be empty in one batch and not in the next. So this goes by edges alone.
struct Outline {
    const Tensor *history_cache, *output;
    std::array<const Tensor *, 3> convs; // of q, k and v, which may be the same
    std::array<const Tensor *, N_INPUT> inputs;
};

std::optional<Outline> outline_of(const Nodes & nodes, int position) {
    const auto source = [&](const Tensor * reader, int operand, std::string_view op) {
        const Tensor * const node = reader && reader->src[operand] ? &nodes.base(*reader->src[operand]) : nullptr;
        return node && nodes.is(*node, op) ? node : nullptr;
    };
    // The node behind an operand, and behind any of these, in order.
    const auto past = [&](const Tensor * reader, int operand, std::initializer_list<std::string_view> ops,
                          std::string_view op) {
        for (const std::string_view optional : ops) {
            if (const Tensor * between = source(reader, operand, optional)) {
                reader = between;
                operand = 0;
            }
        }
        return source(reader, operand, op);
    };
    const Tensor * const node = &nodes[position];
    Outline outline{};
    for (const int operand : {Q, K, V}) {
        outline.convs[operand] = source(past(node, operand, {"REPEAT", "SCALE", "RMS_NORM"}, "SILU"), 0, "SSM_CONV");
        const Tensor *const window = source(outline.convs[operand], 0, "CONCAT"), *const gather =
                                                                                      source(window, 0, "GET_ROWS");
        if (!gather) {
            return std::nullopt;
        }
        outline.history_cache = &nodes.base(*gather->src[0]);
        outline.inputs[operand] = window->src[1];
    }
    const Tensor * const sigmoid = source(node, BETA, "SIGMOID");
    const Tensor * const biased = source(source(source(node, G, "MUL"), 0, "SOFTPLUS"), 0, "ADD");
    for (int i = position + 1; sigmoid && biased && i < lesser(position + REACH, nodes.size()); ++i) {
        const Tensor * const output = nodes.is(nodes[i], "MUL") ? &nodes[i] : nullptr;
        const Tensor *const silu = source(output, 1, "SILU"), *const gate = silu ? silu : source(output, 1, "SIGMOID");
        if (gate && past(source(source(output, 0, "MUL"), 0, "RMS_NORM"), 0, {"CONT"}, "GATED_DELTA_NET") == node) {
            outline.output = output;
            outline.inputs[V + 1] = gate->src[0];
            outline.inputs[V + 2] = source(biased, 0, "CONT") ? source(biased, 0, "CONT")->src[0] : biased->src[0];
            outline.inputs[V + 3] = sigmoid->src[0];
            return outline;
        }
    }
    return std::nullopt;
}

void rank(Stretch & stretch, const Outline & outline) {
    const auto & convs = outline.convs;
    const auto is_late = [&](const Tensor * operand) {
        const size_t at = stretch.index_of(operand);
        return at < stretch.size() && stretch.ranks[at] == REST;
    };
    for (size_t i = 0; i < stretch.size() && !std::count(convs.begin(), convs.end(), stretch.members[i]); ++i) {
        const Tensor * const node = stretch.members[i];
        const bool is_window = std::any_of(convs.begin(), convs.end(), [&](auto * c) { return c->src[0] == node; });
        stretch.ranks[i] = is_window || std::any_of(node->src, std::end(node->src), is_late) ? REST : CACHES;
    }
    for (int input = N_INPUT - 1; input >= 0; --input) {
        stretch.ranks[stretch.index_of(outline.inputs[input])] = input;
    }
    stretch.hoist_operands(CACHES);
}

void arrange_mixer(Graph & graph, const Nodes & nodes, int position, const Outline & outline) {
    Tensor **const at = graph.nodes + position, **const from = at - lesser(position, REACH);
    Tensor ** const first = std::find_if(from, at, [&](Tensor * t) { return t->view_src == outline.history_cache; });
    Stretch stretch(first, std::find(at, graph.nodes + graph.n_node, outline.output) + 1, REST);
    if (stretch.index_of(outline.convs[V]->src[0]) < stretch.size()) {
        rank(stretch, outline);
        stretch.sort(nodes);
    }
}

} // namespace

void arrange_mixers(Graph & graph, const Nodes & nodes, Target & target) {
    const int op = nodes.words.number_of("GATED_DELTA_NET");
    std::vector<const Tensor *> recurrences;
    std::copy_if(graph.nodes, graph.nodes + graph.n_node, std::back_inserter(recurrences),
                 [&](const Tensor * node) { return node->op == op; });
    if (recurrences.empty() || settings().host_forks_streams ||
        !(short_choice().may_take(target) || prompt_choice().may_take(target))) {
        return;
    }
    for (const Tensor * node : recurrences) {
        const int position = int(std::find(graph.nodes, graph.nodes + graph.n_node, node) - graph.nodes);
        if (const std::optional<Outline> outline = outline_of(nodes, position)) {
            arrange_mixer(graph, nodes, position, *outline);
        }
    }
}

} // namespace ssd::delta_net
