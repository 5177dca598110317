#include "ops/mamba2/short_mixer/gathers.h"

namespace ssd::short_mixer {
namespace {

using namespace graph;

bool is_gather(const Nodes & nodes, const Tensor & node) {
    return nodes.is(node, "GET_ROWS") && has_only(node, 2, 0) && nodes.does_work(node);
}

// Any reader after the mixer's store makes it needed.
Gather gather_at(const Nodes & nodes, const mixer::Pattern & mixer, int position) {
    Gather gather{&nodes[position], position, {}, false};
    std::vector<const Tensor *> readers = mixer.members;
    for (int i = position + 1; i < nodes.size() && &nodes[i] != mixer.state_store; ++i) {
        const Tensor & node = nodes[i];
        if (nodes.is(node, "CPY") && !nodes.does_work(node) && &nodes.base(*node.src[0]) == gather.node) {
            gather.empty_readers.push_back(i);
            readers.push_back(&node);
        }
    }
    gather.is_needed = !nodes.is_private(*gather.node, readers);
    return gather;
}

} // namespace

std::optional<Gather> gather_of_histories(const Nodes & nodes, const mixer::Pattern & mixer, int position) {
    const Tensor &history = *mixer.window->src[0], &node = nodes.base(history);
    const int at = nodes.position_of(node, position);
    if (at < 0 || !is_gather(nodes, node) || !is_reshape_of(history, node)) {
        return std::nullopt;
    }
    const Tensor &cache = *node.src[0], &ids = *node.src[1];
    const int64_t size = mixer.problem.n_channel() * CONV_HISTORY;
    if (!is_dense(cache, {size, cache.ne[1], 1, 1}) || cache.ne[1] > INT32_MAX ||
        !is_dense(ids, {mixer.problem.n_seq, 1, 1, 1}, I32)) {
        return std::nullopt;
    }
    return gather_at(nodes, mixer, at);
}

std::optional<Gather> gather_of_states(const Nodes & nodes, const mixer::Pattern & mixer, int position) {
    for (int i = position + 1; i < nodes.size() && &nodes[i] != mixer.state_store; ++i) {
        if (is_gather(nodes, nodes[i]) && floats(*nodes[i].src[0]) == mixer.problem.state_in) {
            return gather_at(nodes, mixer, i);
        }
    }
    return std::nullopt;
}

std::optional<Fill> fill_before(const Nodes & nodes, int position, const float * cache, int64_t row_size,
                                const float * stored, int n_row) {
    constexpr int REACH = 64; // a mixer's nodes, and some
    for (int i = position - 1; i >= greater(0, position - REACH); --i) {
        const Tensor & node = nodes[i];
        const int64_t offset = floats(node) - cache, past = floats(node) - stored;
        if (past >= 0 && past < n_row * row_size && nodes.does_work(node) && nodes.is(node, "FILL")) {
            const bool is_row = offset % row_size == 0 && past % row_size == 0 && is_dense(node, {row_size, 1, 1, 1});
            return is_row && has_only(node, 1, 0) ? std::optional(Fill{i, narrow(offset / row_size)}) : std::nullopt;
        }
    }
    return std::nullopt;
}

} // namespace ssd::short_mixer
