// The rule for the chain that scores pages of keys in llama.cpp's MiniMax-M3 graph:
//
//     POOL_2D(ADD(MUL_MAT(GET_ROWS(cache, cells), q), mask))
//
// The bias and TOP_K that follow are small, and stay with the host.

#include "graph/rule.h"
#include "graph/tuned.h"
#include "ops/indexer/kernels.h"
#include "ops/indexer/proof.h"
#include "runtime/settings.h"

namespace ssd::indexer {
namespace {

using namespace graph;

constexpr int FEW_TOKENS = 64;
constexpr int64_t LEAST_PRODUCTS = 1 << 22; // on an H100 these gain 20%, and half as many lose
constexpr int PAGE_KEYS = GGML_SSD_PAGE_KEYS;
constexpr int32_t PAGE_MAXIMA[] = {0, PAGE_KEYS, 1, PAGE_KEYS, 1, 0, 0}; // POOL_2D's kind, window, stride and padding

std::string_view setting() {
    static const auto read = read_choice("GGML_SSD_INDEXER", {"auto", "1", "0"});
    return read;
}

// Each link reads the one before as its first operand. They are NULL from where the chain breaks.
struct Chain {
    enum Link { GATHER, PRODUCT, SUM, POOL, LINKS };

    const Tensor * node[LINKS] = {};
    int position[LINKS] = {};

    Chain(const Nodes & nodes, int first) {
        constexpr std::string_view ops[] = {"GET_ROWS", "MUL_MAT", "ADD", "POOL_2D"};
        node[GATHER] = &nodes[first];
        position[GATHER] = first;
        for (int link = PRODUCT; link < LINKS && (node[link] = nodes.reader(position[link - 1], ops[link], 0));
             ++link) {
            position[link] = nodes.position_of(*node[link], position[link - 1]);
        }
    }

    const Tensor & operator[](int link) const { return *node[link]; }
};

KeyGather gather_of(const Tensor & node) {
    const Tensor &cache = *node.src[0], &cells = *node.src[1];
    expect(has_only(node, 2, 0) && sizes_of(cache) == Sizes{ring::DIM, cache.ne[1], 1, 1} && cache.nb[0] == 2 &&
               (uintptr_t(cache.data) | cache.nb[1] | uintptr_t(node.data)) % 16 == 0 &&
               is_dense(cells, {cells.ne[0], 1, 1, 1}, I32) && is_dense(node, {ring::DIM, cells.ne[0], 1, 1}),
           UNKNOWN_FORM);
    return {cache.data,          int64_t(cache.nb[1]),
            narrow(cache.ne[1]), reinterpret_cast<const int32_t *>(cells.data),
            narrow(cells.ne[0]), node.data};
}

MaskedScores scores_of(const Chain & chain) {
    const Tensor &product = chain[Chain::PRODUCT], &sum = chain[Chain::SUM], &pool = chain[Chain::POOL];
    const Tensor &q = *product.src[1], &mask = *sum.src[1];
    const int64_t n_key = chain[Chain::GATHER].ne[1];
    expect(std::equal(std::begin(PAGE_MAXIMA), std::end(PAGE_MAXIMA), pool.op_params) && n_key % PAGE_KEYS == 0,
           "its pooling is not the maximum over pages of 128 keys");

    MaskedScores p{};
    p.n_page = narrow(n_key / PAGE_KEYS);
    p.n_head = narrow(sum.ne[1]);
    p.n_token = narrow(sum.ne[2]);
    expect(p.n_head == 1 || p.n_head == 2 || p.n_head == 4, "it does not have 1, 2 or 4 heads");
    p.mask_pitch = stride_of(mask, 2);
    const int64_t n_row = int64_t(p.n_head) * p.n_token;
    // The product's one parameter asks for F32 sums, as ours are.
    expect(has_only(product, 2, 1) && has_only(sum, 2, 0) && has_only(pool, 1, std::size(PAGE_MAXIMA)) &&
               sizes_of(*product.src[0]) == sizes_of(chain[Chain::GATHER]) && is_dense(q, {ring::DIM, n_row, 1, 1}) &&
               is_dense(sum, {n_key, p.n_head, p.n_token, 1}) && sizes_of(*pool.src[0]) == sizes_of(sum) &&
               has_layout(mask, {n_key, 1, p.n_token, 1}, {1, 0, p.mask_pitch, 0}) &&
               is_dense(pool, {p.n_page, p.n_head, p.n_token, 1}) &&
               (uintptr_t(q.data) | uintptr_t(mask.data) | mask.nb[2]) % 16 == 0,
           UNKNOWN_FORM);
    p.q = floats(q);
    p.pages = chain[Chain::GATHER].data;
    p.mask = floats(mask);
    p.scores = floats(pool);
    p.workspace = product.data;
    return p;
}

const char * obstacle(const Chain & chain) {
    if (setting() == "0") {
        return "GGML_SSD_INDEXER is off";
    }
    if (chain[Chain::GATHER].src[0]->type != F16) {
        return "its keys are not F16";
    }
    const Tensor & products = chain[Chain::SUM];
    if (products.ne[2] <= FEW_TOKENS) {
        return "it has 64 tokens or fewer";
    }
    return setting() == "auto" && products.n_element() < LEAST_PRODUCTS ? "the host is faster for so few keys"
                                                                        : nullptr;
}

Claim claim_of_nodes(const Chain & chain) {
    Claim claim;
    claim.add_nodes({std::begin(chain.position), std::end(chain.position)}, chain.position[Chain::POOL]);
    return claim;
}

// The memory that the host has set aside for the intermediates serves us instead of scratch. The keys are gathered
// where and when the host would have, as it may reuse the memory of their cell numbers straight afterwards.
Claim claim_of(const Nodes & nodes, const Chain & chain, bool is_staged) {
    enum Phase { GATHERING, ROUNDING, SCORING, COPYING };
    const int at_gather = chain.position[Chain::GATHER], at_pool = chain.position[Chain::POOL];
    const auto from = [&](int link) { return Span{chain.position[link], at_pool}; };
    Claim claim = claim_of_nodes(chain);
    for (const int operand : {0, 1}) {
        claim.reads(nodes.range(*chain[Chain::GATHER].src[operand]), {at_gather, at_gather}, {GATHERING, GATHERING});
    }
    claim.writes(nodes.range(chain[Chain::GATHER]), from(Chain::GATHER), {GATHERING, SCORING});
    claim.reads(nodes.range(*chain[Chain::PRODUCT].src[1]), from(Chain::PRODUCT), {ROUNDING, ROUNDING});
    claim.reads(nodes.range(*chain[Chain::SUM].src[1]), from(Chain::SUM), {ROUNDING, SCORING});
    claim.writes(nodes.range(chain[Chain::PRODUCT]), from(Chain::PRODUCT), {ROUNDING, COPYING});
    claim.writes(nodes.range(chain[Chain::POOL]), from(Chain::POOL), {is_staged ? COPYING : SCORING, COPYING});
    return claim;
}

struct GatherStep {
    KeyGather problem;

    void run(const Resources & r) const { cuda::gather_keys(problem, r.ordinal, r.stream); }
};

struct ScoringStep {
    MaskedScores problem;
    Plan plan;

    void run(const Resources & r) const { cuda::score_masked(problem, plan, r.ordinal, r.stream); }
};

Verdict examine(const Survey & survey, int position) {
    const Nodes & nodes = survey.nodes;
    if (nodes[position].ne[0] != ring::DIM) {
        return {};
    }
    const Chain chain(nodes, position);
    if (!chain.node[Chain::POOL]) {
        return {};
    }
    if (const char * reason = obstacle(chain)) {
        return reason;
    }
    if (setting() == "auto" && is_found_slower(survey.target, "indexer", chain[Chain::SUM].ne[2])) {
        return FOUND_SLOWER;
    }
    if (const char * reason = survey.obstacle(claim_of_nodes(chain))) {
        return reason;
    }
    for (int link = Chain::PRODUCT; link < Chain::LINKS; ++link) {
        expect(is_reshape_of(*chain[link].src[0], chain[link - 1]), UNKNOWN_FORM);
        expect(link == Chain::PRODUCT || nodes.previous_work(chain.position[link]) == chain.position[link - 1],
               "other nodes lie between its product and its pooling");
    }
    const KeyGather gather = gather_of(chain[Chain::GATHER]);
    MaskedScores scores = scores_of(chain);
    const Range workspace = nodes.range(chain[Chain::PRODUCT]), output = nodes.range(chain[Chain::POOL]);
    scores.is_staged =
        output.overlaps(nodes.range(chain[Chain::GATHER])) || output.overlaps(nodes.range(*chain[Chain::SUM].src[1]));
    const Plan chosen = plan(scores, survey.target.card());
    expect(chosen.scratch_bytes <= workspace.end - workspace.begin, "it is too small");
    prove(survey.target, scores);

    return Take{claim_of(nodes, chain, scores.is_staged),
                {{position, GatherStep{gather}}, {chain.position[Chain::POOL], ScoringStep{scores, chosen}}},
                {{"indexer", "mma", settings().log ? describe(scores.n_row(), scores.n_page, chosen) : ""}},
                may_replay(scores.n_token)};
}

} // namespace

extern const Rule RULE{
    "indexer", false, {"GET_ROWS", "MUL_MAT", "ADD", "POOL_2D"}, examine, setting, [] { return setting() != "0"; },
};

} // namespace ssd::indexer
