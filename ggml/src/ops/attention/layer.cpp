#include "ops/attention/layer.h"

#include "ops/attention/decode/plan.h"
#include "ops/attention/node.h"
#include "ops/attention/rope.h"

namespace ssd::attention {
namespace {

using namespace graph;

constexpr int PREPARING = 0, ATTENDING = 1, MERGING = 2; // phases

constexpr int STORE_REACH = 3; // nodes before the attention: K's, V's, and an older host's cast of the mask
constexpr const char * NO_STORES = "the writes of its cache do not come just before it";

bool has_aligned_rows(const Tensor & t) {
    return t.type == F32 && t.data && t.nb[0] == 4 && (uintptr_t(t.data) | t.nb[1] | t.nb[2]) % 16 == 0;
}

// `t` is [token][head][channel], or has the last two merged.
std::optional<Source> source_of(const Tensor & t, int dim, int n_head, int n_token) {
    const bool has_heads = sizes_of(t) == Sizes{dim, n_head, n_token, 1};
    if (!has_aligned_rows(t) || !(has_heads || sizes_of(t) == Sizes{int64_t(dim) * n_head, n_token, 1, 1})) {
        return std::nullopt;
    }
    return Source{floats(t), has_heads ? stride_of(t, 1) : dim, stride_of(t, has_heads ? 2 : 1), nullptr, 0, false};
}

// Whether `rows` are those of `result`, which is dense.
bool is_all_of(const Source & rows, const Tensor & result, int dim, int n_head, int n_token) {
    return is_dense(result, {dim, n_head, n_token, 1}) && rows.data == floats(result) &&
           (n_head == 1 || rows.stride_head == dim) && (n_token == 1 || rows.stride_token == int64_t(dim) * n_head);
}

// The queries of all sequences, as one run of tokens.
std::optional<Source> queries_of(const AttentionProblem & p) {
    const int64_t stride = p.q.stride_token;
    if (!is_aligned(p.q.data, 16) || (stride | p.q.stride_head) % 4 ||
        (p.n_seq > 1 && p.q.stride_seq != p.n_query * stride)) {
        return std::nullopt;
    }
    return Source{static_cast<const float *>(p.q.data), p.q.stride_head, stride, nullptr, 0, false};
}

} // namespace

Chain::Chain(const Nodes & nodes, const Tensor & operand) : result(&nodes.base(operand)) {
    rope = nodes.is(*result, "ROPE") ? result : nullptr;
    const Tensor * const before = rope ? rope->src[0] : result;
    if (nodes.is(*before, "MUL") && nodes.is(*before->src[0], "RMS_NORM")) {
        weighted = before;
        norm = before->src[0];
    }
}

// The heads of the cache's rows must be those that the attention reads, as a block stores only its own.
const char * Layer::find_store(int which) {
    const Tensor & read = *nodes[position].src[K + which];
    int at = nodes.previous_work(position), n_passed = 0;
    while (at >= 0 && n_passed++ < STORE_REACH &&
           !(nodes.is(nodes[at], "SET_ROWS") && nodes[at].view_src == read.view_src)) {
        at = nodes.previous_work(at);
    }
    if (at < 0 || n_passed > STORE_REACH || !read.view_src) {
        return NO_STORES;
    }
    const Tensor &store = nodes[stores[which] = at], &rows = *store.src[1];
    const Range whole = nodes.range(store), part = nodes.range(read);
    const size_t pitch = store.nb[1];
    const bool is_known =
        has_none_beyond(store, 3, 0) && store.type == F16 && store.nb[0] == 2 &&
        sizes_of(store) == Sizes{int64_t(problem.dim) * problem.n_kv_head, store.ne[1], 1, 1} && rows.type == I64 &&
        rows.nb[0] == 8 && sizes_of(rows) == Sizes{int64_t(problem.n_seq) * problem.n_query, 1, 1, 1} &&
        whole.begin <= part.begin && part.end <= whole.end && pitch > 0 && pitch % 16 == 0 &&
        size_t(part.begin - whole.begin) % pitch == 0 && read.nb[1] % pitch == 0 &&
        (read.ne[3] == 1 || read.nb[3] % pitch == 0) && (read.ne[2] == 1 || read.nb[2] == size_t(2 * problem.dim));
    preparation.stores[which] = {reinterpret_cast<uint16_t *>(store.data), int64_t(pitch / 2), store.ne[1],
                                 reinterpret_cast<const int64_t *>(rows.data)};
    return is_known ? nullptr : UNKNOWN_FORM;
}

// It goes back from the operand for as long as the kernels know the nodes. V's are all left to the host.
const char * Layer::find_source(int which, const Tensor & operand) {
    const int dim = problem.dim, n_token = problem.n_seq * problem.n_query;
    const int n_head = which == Q ? problem.n_head : problem.n_kv_head;
    const std::optional<Source> given = which == Q ? queries_of(problem) : source_of(operand, dim, n_head, n_token);
    if (!given) {
        return UNKNOWN_FORM;
    }
    Source & source = preparation.sources[which] = *given;
    auto & own = sources[which] = {&operand, which == Q ? position : stores[which - K]};
    const Chain chain(nodes, operand);
    if (which == V || !is_all_of(source, *chain.result, dim, n_head, n_token)) {
        return nullptr;
    }
    // Has the source begin before these nodes, if they and its rows are there to be had.
    const auto absorb = [&](const Tensor & first, const Tensor & last_node) {
        const int from = nodes.position_of(first, position), to = nodes.position_of(last_node, position);
        const std::optional<Source> rows = source_of(*first.src[0], dim, n_head, n_token);
        if (from < 0 || to < 0 || !rows || sizes_of(*first.src[0]) != sizes_of(*chain.result)) {
            return false;
        }
        source = {rows->data, rows->stride_head, rows->stride_token, nullptr, 0, source.rotates};
        own.input = first.src[0];
        own.read_at = from;
        hidden.push_back(from);
        if (to != from) {
            hidden.push_back(to);
        }
        return true;
    };
    if (chain.rope) {
        const std::optional<Rope> known = rope ? std::optional(preparation.rope) : rope_of(nodes, *chain.rope);
        if (!known || (rope && !rotate_alike(*rope, *chain.rope)) || !absorb(*chain.rope, *chain.rope)) {
            return nullptr;
        }
        preparation.rope = *known;
        rope = chain.rope;
        source.rotates = true;
    }
    const Tensor * const weights = chain.norm ? chain.weighted->src[1] : nullptr;
    if (weights && has_only(*chain.norm, 1, 1) && has_only(*chain.weighted, 2, 0) && weights->op == nodes.words.none &&
        is_dense(*weights, {dim, 1, 1, 1}) && is_aligned(weights->data, 16) && absorb(*chain.norm, *chain.weighted)) {
        source.norm = floats(*weights);
        source.epsilon = float_parameter(*chain.norm, 0);
    }
    return nullptr;
}

// An earlier graph's launches have all ended, so only this one's nodes matter. Those that write in place are views.
bool Layer::is_settled() const {
    const Tensor & node = nodes[position];
    std::vector<const Tensor *> read;
    for (const Tensor * t : {node.src[K], node.src[V], node.src[MASK], node.src[KV_ROWS], nodes[stores[0]].src[1],
                             nodes[stores[1]].src[1], rope ? rope->src[1] : nullptr}) {
        if (t) {
            read.push_back(t->view_src ? t->view_src : t);
        }
    }
    for (int at = 0; at < position; ++at) {
        const Tensor & earlier = nodes[at];
        if (earlier.view_src && !nodes.is_view(earlier) && at != stores[0] && at != stores[1] &&
            std::count(read.begin(), read.end(), earlier.view_src)) {
            return false;
        }
    }
    return std::all_of(read.begin(), read.end(), [&](const Tensor * t) { return t->op == nodes.words.none; });
}

bool Layer::add_gate() {
    const auto next = [&](int from, std::string_view op, int n_source, int n_param) {
        const int at = from < 0 ? -1 : nodes.next_work(from);
        return at >= 0 && nodes.is(nodes[at], op) && has_only(nodes[at], n_source, n_param) ? at : -1;
    };
    const int copy = next(position, "CONT", 1, 0), sigmoid = next(copy < 0 ? position : copy, "SIGMOID", 1, 1);
    const int product = next(sigmoid, "MUL", 2, 0);
    if (product < 0) {
        return false;
    }
    const Tensor &out = nodes[product], &input = *nodes[copy < 0 ? sigmoid : copy].src[0];
    const auto is_whole = [&](const Tensor & operand, int of) {
        return &nodes.base(operand) == &nodes[of] && is_reshape_of(operand, nodes[of]) &&
               is_dense(nodes[of], sizes_of(nodes[of])) && sizes_of(operand) == sizes_of(out);
    };
    const std::optional<Source> rows = source_of(input, problem.dim, problem.n_head, problem.n_seq * problem.n_query);
    if (!rows || &nodes.base(input) == &nodes[position] || !is_whole(*out.src[0], position) ||
        !is_whole(*out.src[1], sigmoid) || (copy >= 0 && !is_whole(*nodes[sigmoid].src[0], copy)) ||
        !is_dense(out, sizes_of(out)) || !is_aligned(out.data, 16)) {
        return false;
    }
    hidden.insert(hidden.end(), {position, sigmoid});
    if (copy >= 0) {
        hidden.push_back(copy);
    }
    gate = &input;
    problem.gate = rows->as_heads(problem.n_query);
    problem.out.data = out.data;
    last = product;
    return true;
}

std::variant<Layer, const char *> Layer::around(const Nodes & nodes, int position, const AttentionProblem & problem) {
    const Tensor & node = nodes[position];
    if (node.src[K]->type != F16 || node.src[V]->type != F16) {
        return "its cache is not F16";
    }
    Layer layer(nodes, position, problem);
    const char * reason = nullptr;
    if ((reason = layer.find_store(0)) || (reason = layer.find_store(1))) {
        return reason;
    }
    if (layer.stores[0] == layer.stores[1]) {
        return NO_STORES;
    }
    for (const int which : {Q, K, V}) {
        if ((reason = layer.find_source(which, which == Q ? *node.src[Q] : *nodes[layer.stores[which - K]].src[0]))) {
            return reason;
        }
    }
    layer.preparation.is_settled = problem.n_seq * problem.n_query <= MOST_INLINE_TOKENS && layer.is_settled();
    return layer;
}

Claim Layer::claim(bool merges) const {
    const Tensor & node = nodes[position];
    const int finishing = merges ? MERGING : ATTENDING;
    const Span preparing{PREPARING, PREPARING}, attending{PREPARING, ATTENDING}, always{PREPARING, finishing};
    Claim claim;
    const auto reads = [&](const Tensor * tensor, int from, Span phases) {
        if (tensor) {
            claim.reads(nodes.range(*tensor), {from, last}, phases);
        }
    };
    for (const int at : hidden) {
        claim.add_intermediate(at);
    }
    for (const int at : stores) {
        claim.add_result(at);
        claim.writes(nodes.range(nodes[at]), {at, last}, always);
        reads(nodes[at].src[1], at, preparing);
    }
    for (const int which : {Q, K, V}) {
        const auto & own = sources[which];
        const Source & source = preparation.sources[which];
        reads(own.input, own.read_at, which == Q && !source.changes() ? attending : preparing);
        if (source.rotates) {
            reads(rope->src[1], own.read_at, preparing);
        }
    }
    reads(node.src[MASK], position, attending);
    reads(node.src[KV_ROWS], position, attending);
    reads(node.src[SINKS], position, always);
    reads(gate, position, always);
    claim.add_result(last);
    claim.writes(nodes.range(nodes[last]), {last, last}, {finishing, finishing});
    return claim;
}

int Layer::count_host_launches() const {
    const bool copies_gate = gate && nodes.is(nodes[nodes.next_work(position)], "CONT");
    return 2 + preparation.q().changes() + bool(gate) + copies_gate;
}

std::string Layer::describe() const {
    return std::string("; with ") + (preparation.has_norm() ? "the norms, " : "") + (rope ? "RoPE, " : "") +
           (gate ? "the gate, " : "") + "the cache's writes";
}

Verdict take_layer(const Survey & survey, int position, const AttentionProblem & problem, Taker take_with) {
    std::string kept; // what the host keeps, and why
    const auto noted = [&](Verdict verdict) {
        if (Take * const take = std::get_if<Take>(&verdict); take && settings().log && !kept.empty()) {
            take->counts.front().plan += "; the host keeps its " + kept;
        }
        return verdict;
    };
    const auto try_with = [&](const Layer & layer, const std::string & part) -> std::optional<Verdict> {
        try {
            Verdict verdict = take_with(survey, position, layer.problem, &layer);
            const Take * const take = std::get_if<Take>(&verdict);
            const char * const obstacle = take ? survey.obstacle(take->claim) : std::get<const char *>(verdict);
            if (!obstacle) {
                return noted(std::move(verdict));
            }
            kept = part + ", as " + obstacle;
        } catch (const std::runtime_error & refusal) {
            kept = part + ", as " + refusal.what();
        }
        return std::nullopt;
    };
    const std::variant<Layer, const char *> found = Layer::around(survey.nodes, position, problem);
    if (const Layer * const layer = std::get_if<Layer>(&found)) {
        Layer gated = *layer;
        std::optional<Verdict> verdict = gated.add_gate() ? try_with(gated, "gate") : std::nullopt;
        if (verdict || (verdict = try_with(*layer, "neighbours"))) {
            return std::move(*verdict);
        }
    } else {
        kept = std::string("neighbours, as ") + std::get<const char *>(found);
    }
    return noted(take_with(survey, position, problem, nullptr));
}

} // namespace ssd::attention
