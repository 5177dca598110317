// The questions that rules ask of a graph. Rules match by edges, as the order of nodes differs between hosts.

#pragma once

#include "graph/ggml.h"

#include <array>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace ssd::graph {

using Sizes = std::array<int64_t, 4>;

// Why a rule leaves nodes to the host. The text has no sizes in it, as the counters add up by reason.
struct Mismatch : std::runtime_error {
    using runtime_error::runtime_error;
};

constexpr const char * UNKNOWN_FORM = "its operands have a type or a layout that the kernels do not know";

inline void expect(bool holds, const char * otherwise) {
    if (!holds) {
        throw Mismatch(otherwise);
    }
}

inline int narrow(int64_t size) {
    expect(size <= INT32_MAX, "it is too large");
    return int(size);
}

struct Range {
    const char * begin = nullptr;
    const char * end = nullptr;

    bool overlaps(const Range & other) const { return begin < other.end && other.begin < end; }
};

// Whether `tensor` has this type and these sizes, and strides (in elements) that agree wherever they matter.
bool has_layout(const Tensor & tensor, const Sizes & sizes, const Sizes & strides, Type type = F32);
bool is_dense(const Tensor & tensor, const Sizes & sizes, Type type = F32);
inline Sizes sizes_of(const Tensor & t) { return {t.ne[0], t.ne[1], t.ne[2], t.ne[3]}; }
inline int64_t stride_of(const Tensor & t, int axis) { return int64_t(t.nb[axis] / 4); }
inline float * floats(const Tensor & t) { return reinterpret_cast<float *>(t.data); }

inline float float_parameter(const Tensor & node, int which) {
    float value;
    std::memcpy(&value, &node.op_params[which], sizeof value);
    return value;
}

// Whether `view` is all of `tensor`, in the same order.
inline bool is_reshape_of(const Tensor & view, const Tensor & tensor) {
    return view.data == tensor.data && view.n_element() == tensor.n_element() && is_dense(view, sizes_of(view));
}

// Whether the node has no operand from `n_source` on, and no parameter from `n_param` on. A later host may add some.
bool has_none_beyond(const Tensor & node, int n_source, int n_param);
// The same, and it has every operand before that.
bool has_only(const Tensor & node, int n_source, int n_param);

class Nodes {
  public:
    Nodes(const Graph & graph, const Vocabulary & words, size_t (*nbytes)(const Tensor *))
        : words(words), graph(graph), nbytes(nbytes), n_node(graph.n_node) {}

    const Vocabulary & words;

    // The first `count` alone. What the others read is not private.
    Nodes head(int count) const {
        Nodes fewer = *this;
        fewer.n_node = count;
        return fewer;
    }

    int size() const { return n_node; }
    const Tensor & operator[](int position) const { return *graph.nodes[position]; }
    Range range(const Tensor & tensor) const { return {tensor.data, tensor.data + nbytes(&tensor)}; }

    // `op` is ggml's name, such as "MUL_MAT". A UNARY or GLU node goes by its function's, such as "SILU".
    bool is(const Tensor & node, std::string_view op) const;
    bool is_view(const Tensor & tensor) const;
    bool does_work(const Tensor & node) const;

    // The position of the nearest node that does work, or -1.
    int next_work(int position) const { return nearest_work(position, 1); }
    int previous_work(int position) const { return nearest_work(position, -1); }

    // The tensor behind any views.
    const Tensor & base(const Tensor & tensor) const;

    // Both look only near `position`. This gives -1 for a tensor that is not computed there.
    int position_of(const Tensor & node, int position) const;
    // The first later node of this op that reads the node at `position`, through any views, as its operand `operand`.
    const Tensor * reader(int position, std::string_view op, int operand) const;

    // Whether `members` are the only readers of those nodes and of their views, and nobody outside the graph can see
    // any.
    bool are_private(const std::vector<const Tensor *> & hidden, const std::vector<const Tensor *> & members) const;
    bool is_private(const Tensor & node, const std::vector<const Tensor *> & members) const {
        return are_private({&node}, members);
    }

  private:
    bool is_seen_from_outside(const Tensor & tensor) const;
    int nearest_work(int position, int direction) const;

    const Graph & graph;
    size_t (*nbytes)(const Tensor *);
    int n_node;
};

} // namespace ssd::graph
