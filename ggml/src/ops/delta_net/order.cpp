// llama.cpp makes each of a mixer's inputs just before its first use, and its allocator then gives a later one the
// memory of an earlier one. One step needs them all at once, so the nodes are reordered before they get their memory:
//
//     the products for qkv, z, alpha and beta     which can then share their activations
//     the fills and gathers of both caches        which the host keeps in a step that moves rows
//     the rest of the mixer

#include "ops/delta_net/choice.h"
#include "ops/delta_net/pattern.h"
#include "runtime/settings.h"

#include <numeric>
#include <optional>

namespace ssd::delta_net {
namespace {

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

using Stretch = std::vector<Tensor *>;

size_t index_of(const Stretch & stretch, const Tensor * node) {
    return std::find(stretch.begin(), stretch.end(), node) - stretch.begin();
}

// No node's rank is less than that of one of its operands.
std::vector<int> ranks_of(const Stretch & stretch, const Outline & outline) {
    const size_t n = stretch.size();
    std::vector<int> ranks(n + 1, REST); // the last stands for all that are outside
    const auto & convs = outline.convs;
    const auto is_late = [&](const Tensor * operand) {
        const size_t at = operand ? index_of(stretch, operand) : n;
        return at < n && ranks[at] == REST;
    };
    for (size_t i = 0; i < n && !std::count(convs.begin(), convs.end(), stretch[i]); ++i) {
        const bool is_window =
            std::any_of(convs.begin(), convs.end(), [&](auto * c) { return c->src[0] == stretch[i]; });
        ranks[i] = is_window || std::any_of(stretch[i]->src, std::end(stretch[i]->src), is_late) ? REST : CACHES;
    }
    for (int rank = N_INPUT - 1; rank >= 0; --rank) {
        ranks[index_of(stretch, outline.inputs[rank])] = rank;
    }
    for (size_t i = n; i-- > 0;) {
        for (const Tensor * operand : stretch[i]->src) {
            if (operand && ranks[i] < CACHES) {
                int & rank = ranks[index_of(stretch, operand)];
                rank = lesser(rank, ranks[i]);
            }
        }
    }
    ranks.pop_back();
    return ranks;
}

// Edges do not show that a node writes in place what another uses.
bool would_swap_a_write(const Nodes & nodes, const Stretch & stretch, const std::vector<int> & ranks) {
    for (size_t i = 0; i < stretch.size(); ++i) {
        const Tensor * const written = nodes.is_view(*stretch[i]) ? nullptr : stretch[i]->view_src;
        const auto is_written = [&](const Tensor * t) { return t && (t == written || t->view_src == written); };
        for (size_t j = 0; written && j < stretch.size(); ++j) {
            const Tensor & other = *stretch[j];
            if (ranks[lesser(i, j)] > ranks[greater(i, j)] && !nodes.is_view(other) &&
                (is_written(&other) || std::any_of(other.src, std::end(other.src), is_written))) {
                return true;
            }
        }
    }
    return false;
}

void arrange_mixer(Graph & graph, const Nodes & nodes, int position, const Outline & outline) {
    Tensor **const at = graph.nodes + position, **const from = at - lesser(position, REACH);
    Tensor ** const first = std::find_if(from, at, [&](Tensor * t) { return t->view_src == outline.history_cache; });
    const Stretch stretch(first, std::find(at, graph.nodes + graph.n_node, outline.output) + 1);
    if (index_of(stretch, outline.convs[V]->src[0]) == stretch.size()) {
        return;
    }
    const std::vector<int> ranks = ranks_of(stretch, outline);
    if (would_swap_a_write(nodes, stretch, ranks)) {
        return;
    }
    std::vector<size_t> order(stretch.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return ranks[a] < ranks[b]; });
    std::transform(order.begin(), order.end(), first, [&](size_t i) { return stretch[i]; });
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
