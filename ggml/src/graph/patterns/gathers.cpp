#include "graph/patterns/gathers.h"

namespace ssd::patterns {
namespace {

bool is_gather(const Nodes & nodes, const Tensor & node) {
    return nodes.is(node, "GET_ROWS") && has_only(node, 2, 0) && nodes.does_work(node);
}

// Any reader after the mixer's store makes it needed.
Gather gather_at(const Nodes & nodes, const MixerNodes & mixer, int position) {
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

void Gather::elide_in(Claim & claim) const {
    claim.add_intermediate(position);
    claim.left_to_host.insert(claim.left_to_host.end(), empty_readers.begin(), empty_readers.end());
}

std::optional<Gather> gather_of(const Nodes & nodes, const MixerNodes & mixer, const Tensor & rows, int position) {
    const Tensor & node = nodes.base(rows);
    const int at = nodes.position_of(node, position);
    if (at < 0 || !is_gather(nodes, node) || !is_reshape_of(rows, node)) {
        return std::nullopt;
    }
    const Tensor &cache = *node.src[0], &ids = *node.src[1];
    const int64_t n_seq = mixer.window->ne[2];
    if (!is_dense(cache, {rows.n_element() / n_seq, cache.ne[1], 1, 1}) || cache.ne[1] > INT32_MAX ||
        !is_dense(ids, {n_seq, 1, 1, 1}, I32)) {
        return std::nullopt;
    }
    return gather_at(nodes, mixer, at);
}

std::optional<Gather> gather_after(const Nodes & nodes, const MixerNodes & mixer, const float * cache, int position) {
    for (int i = position + 1; i < nodes.size() && &nodes[i] != mixer.state_store; ++i) {
        if (is_gather(nodes, nodes[i]) && floats(*nodes[i].src[0]) == cache) {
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

bool are_settled(const Nodes & nodes, const std::vector<const Tensor *> & bases, int position,
                 const std::function<bool(int)> & is_taken_over) {
    const auto is_read = [&](const Tensor * t) { return std::find(bases.begin(), bases.end(), t) != bases.end(); };
    for (int i = 0; i < position; ++i) {
        if (nodes[i].view_src && is_read(nodes[i].view_src) && nodes.does_work(nodes[i]) && !is_taken_over(i)) {
            return false;
        }
    }
    return std::all_of(bases.begin(), bases.end(), [&](const Tensor * t) { return t->op == nodes.words.none; });
}

} // namespace ssd::patterns
