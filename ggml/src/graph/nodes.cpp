#include "graph/nodes.h"

#include "runtime/arithmetic.h"

#include <algorithm>

namespace ssd::graph {
namespace {

constexpr int REACH = 256; // nodes; several layers' worth

constexpr auto is_set = [](auto value) { return bool(value); };

} // namespace

bool has_layout(const Tensor & tensor, const Sizes & sizes, const Sizes & strides, Type type) {
    for (int axis = 0; axis < 4; ++axis) {
        if (tensor.ne[axis] != sizes[axis] || (sizes[axis] > 1 && int64_t(tensor.nb[axis]) != strides[axis] * 4)) {
            return false;
        }
    }
    return tensor.type == type && tensor.data && is_aligned(tensor.data, 4);
}

bool is_dense(const Tensor & tensor, const Sizes & sizes, Type type) {
    return has_layout(tensor, sizes, {1, sizes[0], sizes[0] * sizes[1], sizes[0] * sizes[1] * sizes[2]}, type);
}

bool has_none_beyond(const Tensor & node, int n_source, int n_param) {
    return std::none_of(node.src + n_source, std::end(node.src), is_set) &&
           std::none_of(node.op_params + n_param, std::end(node.op_params), is_set);
}

bool has_only(const Tensor & node, int n_source, int n_param) {
    return std::all_of(node.src, node.src + n_source, is_set) && has_none_beyond(node, n_source, n_param);
}

bool Nodes::is(const Tensor & node, std::string_view op) const {
    if (node.op == words.unary || node.op == words.glu) {
        return op == words.function_name(&node);
    }
    return size_t(node.op) < words.ops.size() && op == words.ops[node.op];
}

bool Nodes::is_view(const Tensor & t) const {
    return t.op == words.view || t.op == words.reshape || t.op == words.permute || t.op == words.transpose;
}

bool Nodes::does_work(const Tensor & node) const {
    return node.op != words.none && !is_view(node) && node.n_element() > 0 &&
           (node.flags & words.compute_flag) == words.compute_flag;
}

const Tensor & Nodes::base(const Tensor & tensor) const {
    return is_view(tensor) && tensor.src[0] ? base(*tensor.src[0]) : tensor;
}

int Nodes::nearest_work(int position, int direction) const {
    for (int i = position + direction; i >= 0 && i < size(); i += direction) {
        if (does_work(*graph.nodes[i])) {
            return i;
        }
    }
    return -1;
}

int Nodes::position_of(const Tensor & node, int position) const {
    for (int distance = 0; distance < REACH; ++distance) {
        for (const int i : {position - distance, position + distance}) {
            if (i >= 0 && i < size() && graph.nodes[i] == &node) {
                return does_work(node) ? i : -1;
            }
        }
    }
    return -1;
}

// The search ends once it has passed every edge that leads to the node or to one of its views.
const Tensor * Nodes::reader(int position, std::string_view op, int operand) const {
    const Tensor * const own = graph.nodes[position];
    const Tensor * const memory = own->view_src ? own->view_src : own;
    const auto is_own = [&](const Tensor * t) { return t == own || (t && t->view_src == memory && &base(*t) == own); };
    int n_edge = graph.use_count(own); // negative if it is unknown
    for (int i = position + 1; n_edge != 0 && i < lesser(position + REACH, size()); ++i) {
        const Tensor & node = *graph.nodes[i];
        if (is_own(node.src[operand]) && is(node, op) && does_work(node)) {
            return &node;
        }
        if (const int n_own = n_edge < 0 ? 0 : int(std::count_if(node.src, std::end(node.src), is_own))) {
            const int n_further = is_view(node) ? graph.use_count(&node) : 0;
            n_edge = n_further < 0 ? -1 : n_edge - n_own + n_further;
        }
    }
    return nullptr;
}

// The scheduler ends a part after each node that an eval callback asks for. The callback may then read that node and
// its operands, as llama-imatrix does.
bool Nodes::is_seen_from_outside(const Tensor & tensor) const {
    const Tensor & last = *graph.nodes[graph.n_node - 1];
    return tensor.flags & words.output_flag ||
           (graph.is_part() && (&tensor == &last || std::count(std::begin(last.src), std::end(last.src), &tensor)));
}

bool Nodes::are_private(const std::vector<const Tensor *> & hidden, const std::vector<const Tensor *> & members) const {
    // The edges from members that end at each of those nodes, and at each of their views. A view's own edge counts
    // once, however many read the view.
    struct Target {
        const Tensor * tensor;
        int n_edge;
    };
    std::vector<Target> targets;
    targets.reserve(hidden.size() + members.size());
    std::transform(hidden.begin(), hidden.end(), std::back_inserter(targets), [](auto * t) { return Target{t, 0}; });
    const auto find = [&](const Tensor * t, size_t first, size_t end) {
        while (first < end && targets[first].tensor != t) {
            ++first;
        }
        return first;
    };
    for (const Tensor * member : members) {
        for (const Tensor * source : member->src) {
            const size_t node = source ? find(&base(*source), 0, hidden.size()) : hidden.size();
            for (bool is_new = node < hidden.size(); is_new; source = source->src[0]) {
                const size_t at = source == targets[node].tensor ? node : find(source, hidden.size(), targets.size());
                if ((is_new = at == targets.size())) {
                    targets.push_back({source, 0});
                }
                ++targets[at].n_edge;
            }
        }
    }
    return std::all_of(targets.begin(), targets.end(), [&](const Target & target) {
        return target.n_edge > 0 && graph.use_count(target.tensor) == target.n_edge &&
               !is_seen_from_outside(*target.tensor);
    });
}

} // namespace ssd::graph
