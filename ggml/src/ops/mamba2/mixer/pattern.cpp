#include "ops/mamba2/mixer/pattern.h"

#include "ops/mamba2/scan/rule.h"

#include <algorithm>
#include <climits>
#include <cstring>

namespace ssd::mixer {
namespace {

// A copy pairs elements in order, so its sides may have any shape. This gives the strides that `side` has when it is
// read with `sizes`, whose first axis must be dense.
bool strides_as(const Tensor & side, const Sizes & sizes, Sizes & strides) {
    strides = {1, stride_of(side, 1), stride_of(side, 2), 0};
    if (has_layout(side, sizes, strides)) {
        return true;
    }
    strides = {1, sizes[0], sizes[0] * sizes[1], 0};
    return side.n_element() == sizes[0] * sizes[1] * sizes[2] && is_dense(side, sizes_of(side));
}

ggml_ssd_rows aligned_rows(float * data, int64_t stride_token, int64_t stride_seq) {
    const ggml_ssd_rows rows{data, stride_token, stride_seq, GGML_SSD_F32};
    expect(is_plain(rows), UNALIGNED);
    return rows;
}

} // namespace

Pattern::Pattern(const Nodes & nodes, int position)
    : problem(scan::problem_of(nodes[position])), members{&nodes[position]}, scan(&nodes[position]), nodes(nodes),
      position(position) {
    match_convolution();
    match_history_store();
    match_dt();
    match_state_store();
    match_gate();
    match_norm();
    for (const Tensor * member : members) {
        positions.push_back(nodes.position_of(*member, position));
    }
}

int Pattern::position_of(const Tensor * member) const {
    return positions[std::find(members.begin(), members.end(), member) - members.begin()];
}

// A store has its destination as an operand too.
bool Pattern::is_input(const Tensor * member, const Tensor * operand) const {
    return operand && !std::count(members.begin(), members.end(), &nodes.base(*operand)) &&
           !((member == history_store || member == state_store) && operand->data == member->data);
}

const Tensor & Pattern::member(const Tensor * node, std::string_view op, int n_source, int n_param,
                               const char * otherwise) {
    expect(node && nodes.is(*node, op) && node->type == F32 && has_only(*node, n_source, n_param) &&
               nodes.position_of(*node, position) >= 0,
           otherwise);
    members.push_back(node);
    return *node;
}

void Pattern::match_convolution() {
    constexpr const char * OTHER = "x, B and C are not made here by a convolution with bias and SiLU";
    ScanProblem & p = problem;
    active = &member(&nodes.base(*scan->src[scan::X]), "SILU", 1, 1, OTHER);
    const Tensor & biased = member(active->src[0], "ADD", 2, 0, OTHER);
    const Tensor & conv = member(biased.src[0], "SSM_CONV", 2, 0, OTHER);
    window = &member(conv.src[0], "CONCAT", 2, 0, OTHER);

    const Tensor &weights = *conv.src[1], &bias = *biased.src[1], &history = *window->src[0], &raw = *window->src[1];
    const int64_t C = p.n_channel(), T = p.n_token, S = p.n_seq;
    expect(weights.ne[0] == CONV_WIDTH, "its convolution is not 4 wide");
    expect(is_dense(*active, {C, T, S, 1}) && is_dense(bias, {C, 1, 1, 1}) &&
               is_dense(weights, {CONV_WIDTH, C, 1, 1}) && is_dense(*window, {CONV_HISTORY + T, C, S, 1}) &&
               has_layout(history, {CONV_HISTORY, C, S, 1}, {1, CONV_HISTORY, stride_of(history, 2), 0}) &&
               has_layout(raw, {T, C, S, 1}, {stride_of(raw, 0), 1, stride_of(raw, 2), 0}),
           OTHER);
    expect(is_aligned(weights.data, 16) && is_aligned(bias.data, 16), UNALIGNED);
    p.conv = {floats(weights), floats(bias), floats(history), stride_of(history, 2)};

    int64_t column = 0;
    for (const auto & [operand, rows] : {std::pair{scan::X, &p.x}, {scan::B, &p.B}, {scan::C, &p.C}}) {
        const Tensor & view = *scan->src[operand];
        expect(&nodes.base(view) == active && floats(view) == floats(*active) + column &&
                   has_layout(view, sizes_of(view), {1, view.ne[0], C, C * T}),
               OTHER);
        *rows = aligned_rows(floats(raw) + column, stride_of(raw, 0), S > 1 ? stride_of(raw, 2) : 0);
        column += view.ne[0] * view.ne[1];
    }
}

void Pattern::match_history_store() {
    constexpr const char * OTHER = "the convolution's history is not stored here in a known way";
    const int64_t C = problem.n_channel(), T = problem.n_token, S = problem.n_seq, length = CONV_HISTORY + T;
    const int from = nodes.position_of(*window, position);

    if (const Tensor * copy = nodes.reader(from, "CPY", 0)) {
        history_store = &member(copy, "CPY", 2, 0, OTHER);
        const Tensor & last = *copy->src[0];
        Sizes strides;
        expect(floats(last) == floats(*window) + T &&
                   has_layout(last, {CONV_HISTORY, C, S, 1}, {1, length, length * C, 0}) &&
                   strides_as(*copy, {CONV_HISTORY * C, S, 1, 1}, strides),
               OTHER);
        problem.next_history = {floats(*copy), nullptr, 0, strides[1], 1, 1};
        return;
    }
    // With rollback, overlapping windows go to the slots that a tensor names.
    history_store = &member(nodes.reader(from, "SET_ROWS", 0), "SET_ROWS", 3, 0, OTHER);
    const Tensor &windows = *history_store->src[0], &slots = *history_store->src[1], &cache = *history_store;
    const int64_t n = windows.ne[1];
    expect(n <= T && floats(windows) == floats(*window) + T - (n - 1) &&
               has_layout(windows, {CONV_HISTORY, n, C, S}, {1, 1, length, length * C}) &&
               is_dense(slots, {n, 1, 1, 1}, I32) && cache.ne[1] <= INT_MAX &&
               has_layout(cache, {CONV_HISTORY, cache.ne[1], C, S},
                          {1, stride_of(cache, 1), CONV_HISTORY, stride_of(cache, 3)}),
           OTHER);
    problem.next_history = {floats(cache),
                            reinterpret_cast<const int32_t *>(slots.data),
                            stride_of(cache, 1),
                            stride_of(cache, 3),
                            int(n),
                            int(cache.ne[1])};
    match_countdown(slots);
}

// llama.cpp makes the slots as int(K - 1 - arange(K)), in nodes that may get the history's memory. So they are elided.
void Pattern::match_countdown(const Tensor & slots) {
    const Tensor & cast = nodes.base(slots);
    if (!nodes.is(cast, "CPY") || cast.view_src || !nodes.is(*cast.src[0], "SCALE") ||
        !nodes.is(*cast.src[0]->src[0], "ARANGE")) {
        return;
    }
    const Tensor &scaled = *cast.src[0], &count = *scaled.src[0];
    const int64_t K = count.ne[0];
    const float steps[] = {0, float(K), 1}, line[] = {-1, float(K - 1)};
    const std::vector<const Tensor *> chain = {&count, &scaled, &cast, history_store};
    const auto can_elide = [&](const Tensor * node) {
        return nodes.position_of(*node, position) >= 0 && nodes.is_private(*node, chain);
    };
    if (!std::memcmp(count.op_params, steps, sizeof steps) && !std::memcmp(scaled.op_params, line, sizeof line) &&
        is_dense(cast, {K, 1, 1, 1}, I32) && nodes.range(slots).end == nodes.range(cast).end &&
        std::all_of(chain.begin(), chain.end() - 1, can_elide)) {
        members.insert(members.end(), chain.begin(), chain.end() - 1);
        problem.next_history.slots = nullptr;
    }
}

void Pattern::match_dt() {
    constexpr const char * OTHER = "dt is not made here by adding a bias";
    ScanProblem & p = problem;
    dt_sum = &member(scan->src[scan::DT], "ADD", 2, 0, OTHER);
    dt_copy = &member(dt_sum->src[0], "CONT", 1, 0, OTHER);
    const Tensor &raw = *dt_copy->src[0], &bias = *dt_sum->src[1];
    expect(has_layout(raw, sizes_of(*dt_sum), {1, stride_of(raw, 1), stride_of(raw, 2), 0}) &&
               is_dense(bias, {p.n_head, 1, 1, 1}),
           OTHER);
    p.dt = {raw.data, stride_of(raw, 1), stride_of(raw, 2), GGML_SSD_F32};
    p.dt_bias = floats(bias);
}

void Pattern::match_state_store() {
    constexpr const char * OTHER = "the states are not copied to the cache here in a known way";
    const ScanProblem & p = problem;
    state_store = &member(nodes.reader(position, "CPY", 0), "CPY", 2, 0, OTHER);
    const Tensor & states = *state_store->src[0];
    const int64_t size = p.n_head * p.head_state_size(), n_written = lesser(p.n_snapshot, p.n_token);
    Sizes strides;
    expect(floats(states) == p.state_out && is_dense(states, sizes_of(states)) &&
               strides_as(*state_store, {size, p.n_seq, n_written, 1}, strides) &&
               (p.n_seq == 1 || strides[1] == size) && (n_written == 1 || strides[2] >= size * p.n_seq),
           OTHER);
    finish.states = p.state_out;
    finish.cache = floats(*state_store);
    finish.snapshot_size = size * p.n_seq;
    finish.cache_stride_snapshot = n_written > 1 ? strides[2] : finish.snapshot_size;
    finish.n_snapshot = int(n_written);
    expect(is_aligned(p.state_in, 16) && is_aligned(finish.states, 16) && is_aligned(finish.cache, 16) &&
               (size | finish.cache_stride_snapshot) % 4 == 0,
           UNALIGNED);
}

void Pattern::match_gate() {
    constexpr const char * OTHER = "y is not followed here by the D term and a SwiGLU gate";
    ScanProblem & p = problem;
    sum = &member(nodes.reader(position, "ADD", 0), "ADD", 2, 0, OTHER);
    skip = &member(sum->src[1], "MUL", 2, 0, OTHER);
    gated = &member(nodes.reader(nodes.position_of(*sum, position), "SWIGLU", 1), "SWIGLU", 2, 1, OTHER);
    z_copy = &member(gated->src[0], "CONT", 1, 0, OTHER);

    const Tensor &x = *scan->src[scan::X], &y = *sum->src[0], &D = *skip->src[1], &z = *z_copy->src[0];
    const Sizes sizes = sizes_of(x);
    expect(y.data == scan->data && is_dense(y, sizes) && skip->src[0] == &x && is_dense(D, {1, p.n_head, 1, 1}) &&
               gated->src[1] == sum && is_dense(*gated, sizes) &&
               has_layout(z, sizes, {1, p.head_dim, stride_of(z, 2), stride_of(z, 3)}),
           OTHER);
    p.D = floats(D);
    p.z = aligned_rows(floats(z), stride_of(z, 2), p.n_seq > 1 ? stride_of(z, 3) : 0);
    expect(p.z.stride_token == p.x.stride_token && p.z.stride_seq == p.x.stride_seq,
           "z and x are not parts of the same rows");
}

// A norm of any other form stays with the host.
void Pattern::match_norm() {
    const ScanProblem & p = problem;
    output = gated;
    finish.length = p.head_dim;
    finish.n_group = p.n_head;

    const Tensor * norm = nodes.reader(nodes.position_of(*gated, position), "RMS_NORM", 0);
    const int norm_position = norm ? nodes.position_of(*norm, position) : -1;
    const Tensor * weighted = norm_position >= 0 ? nodes.reader(norm_position, "MUL", 0) : nullptr;
    if (weighted && nodes.position_of(*weighted, position) >= 0 && has_only(*norm, 1, 1) && has_only(*weighted, 2, 0)) {
        const Tensor & weights = *weighted->src[1];
        const int64_t length = norm->ne[0], n_group = norm->ne[1];
        if (is_reshape_of(*norm->src[0], *gated) && weighted->src[0] == norm && is_dense(*weighted, sizes_of(*norm)) &&
            length * n_group == p.n_head * p.head_dim && is_dense(weights, {length, n_group, 1, 1}) &&
            is_aligned(weights.data, 16) && length % 4 == 0 && length <= MAX_NORM_LENGTH &&
            nodes.is_private(*gated, {norm}) && nodes.is_private(*norm, {weighted})) {
            members.insert(members.end(), {norm, weighted});
            output = weighted;
            finish.weights = floats(weights);
            finish.length = int(length);
            finish.n_group = int(n_group);
            finish.epsilon = float_parameter(*norm, 0);
        }
    }
    const int64_t n_row = output->n_element() / finish.length;
    expect(n_row <= INT_MAX / 2 && finish.length <= MAX_NORM_LENGTH, "it is too large");
    expect(is_aligned(output->data, 16) && finish.length % 4 == 0, UNALIGNED);
    finish.n_row = int(n_row);
    finish.out = floats(*output);
}

matmul::Activations Pattern::before_norm(const Tensor & y) const {
    const FinishProblem & f = finish;
    const int row = f.n_group * f.length;
    const auto prologue = f.weights ? matmul::Prologue::NORM : matmul::Prologue::NONE;
    return {floats(y), row, f.n_row / f.n_group, row, prologue, f.weights, 0, f.length, f.epsilon};
}

} // namespace ssd::mixer
