#include "graph/patterns/mixers.h"

#include <climits>

namespace ssd::patterns {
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

} // namespace

MixerNodes::MixerNodes(const Nodes & nodes, int position)
    : members{&nodes[position]}, nodes(nodes), position(position), positions{position} {}

void MixerNodes::add(const Tensor & node) {
    members.push_back(&node);
    positions.push_back(nodes.position_of(node, position));
}

int MixerNodes::position_of(const Tensor * member) const {
    return positions[std::find(members.begin(), members.end(), member) - members.begin()];
}

bool MixerNodes::is_store(const Tensor * member) const {
    return member->view_src && (nodes.is(*member, "CPY") || nodes.is(*member, "SET_ROWS"));
}

// A store has its destination as an operand too.
bool MixerNodes::is_input(const Tensor * member, const Tensor * operand) const {
    return operand && !std::count(members.begin(), members.end(), &nodes.base(*operand)) &&
           !(operand->data == member->data && is_store(member));
}

const Tensor & MixerNodes::member(const Tensor * node, std::string_view op, int n_source, int n_param,
                                  const char * otherwise) {
    expect(node && nodes.is(*node, op) && node->type == F32 && has_only(*node, n_source, n_param) &&
               nodes.position_of(*node, position) >= 0,
           otherwise);
    add(*node);
    return *node;
}

const Tensor * MixerNodes::reader_of(const Tensor & member, std::string_view op, int operand) const {
    return nodes.reader(position_of(&member), op, operand);
}

Convolution MixerNodes::match_convolution(const Tensor * conv, const Sizes & sizes, const char * otherwise) {
    window = &member(member(conv, "SSM_CONV", 2, 0, otherwise).src[0], "CONCAT", 2, 0, otherwise);
    const Tensor &weights = *conv->src[1], &history = *window->src[0], &raw = *window->src[1];
    const int64_t C = sizes[0], T = sizes[1], S = sizes[2];
    expect(weights.ne[0] == CONV_WIDTH, "its convolution is not 4 wide");
    expect(is_dense(weights, {CONV_WIDTH, C, 1, 1}) && is_dense(*window, {CONV_HISTORY + T, C, S, 1}) &&
               has_layout(history, {CONV_HISTORY, C, S, 1}, {1, CONV_HISTORY, stride_of(history, 2), 0}) &&
               has_layout(raw, {T, C, S, 1}, {stride_of(raw, 0), 1, stride_of(raw, 2), 0}),
           otherwise);
    expect(is_aligned(weights.data, 16), UNALIGNED_ROWS);
    return {floats(weights), nullptr, floats(history), stride_of(history, 2)};
}

HistoryStore MixerNodes::match_history_store() {
    constexpr const char * OTHER = "the convolution's history is not stored here in a known way";
    const int64_t length = window->ne[0], T = length - CONV_HISTORY, C = window->ne[1], S = window->ne[2];
    const int from = nodes.position_of(*window, position);

    if (const Tensor * copy = nodes.reader(from, "CPY", 0)) {
        history_store = &member(copy, "CPY", 2, 0, OTHER);
        const Tensor & last = *copy->src[0];
        Sizes strides{1, stride_of(*copy, 2)};
        expect(floats(last) == floats(*window) + T &&
                   has_layout(last, {CONV_HISTORY, C, S, 1}, {1, length, length * C, 0}) &&
                   (has_layout(*copy, sizes_of(last), {1, CONV_HISTORY, strides[1], 0}) ||
                    strides_as(*copy, {CONV_HISTORY * C, S, 1, 1}, strides)),
               OTHER);
        return {floats(*copy), nullptr, 0, strides[1], 1, 1};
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
    return {floats(cache),
            match_countdown(slots) ? nullptr : reinterpret_cast<const int32_t *>(slots.data),
            stride_of(cache, 1),
            stride_of(cache, 3),
            int(n),
            int(cache.ne[1])};
}

// llama.cpp makes the slots as int(K - 1 - arange(K)), in nodes that may get the history's memory. So they are elided.
bool MixerNodes::match_countdown(const Tensor & slots) {
    const Tensor & cast = nodes.base(slots);
    if (!nodes.is(cast, "CPY") || cast.view_src || !nodes.is(*cast.src[0], "SCALE") ||
        !nodes.is(*cast.src[0]->src[0], "ARANGE")) {
        return false;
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
        std::for_each(chain.begin(), chain.end() - 1, [&](const Tensor * node) { add(*node); });
        return true;
    }
    return false;
}

void MixerNodes::match_state_store(FinishProblem & finish, float * states, int64_t size, int n_seq, int n_snapshot) {
    constexpr const char * OTHER = "the states are not copied to the cache here in a known way";
    state_store = &member(nodes.reader(position, "CPY", 0), "CPY", 2, 0, OTHER);
    const Tensor & source = *state_store->src[0];
    Sizes strides;
    expect(floats(source) == states && is_dense(source, sizes_of(source)) &&
               strides_as(*state_store, {size, n_seq, n_snapshot, 1}, strides) && (n_seq == 1 || strides[1] == size) &&
               (n_snapshot == 1 || strides[2] >= size * n_seq),
           OTHER);
    finish.states = states;
    finish.cache = floats(*state_store);
    finish.snapshot_size = size * n_seq;
    finish.cache_stride_snapshot = n_snapshot > 1 ? strides[2] : finish.snapshot_size;
    finish.n_snapshot = n_snapshot;
    expect(is_aligned(states, 16) && is_aligned(finish.cache, 16) && (size | finish.cache_stride_snapshot) % 4 == 0,
           UNALIGNED_ROWS);
}

} // namespace ssd::patterns
