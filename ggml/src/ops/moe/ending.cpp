#include "ops/moe/ending.h"

namespace ssd::moe {
namespace {

// Goes back from the sum's other operand to the block's input. Each function throws a Mismatch where it finds no way.
class SharedWalk {
  public:
    SharedWalk(const Nodes & nodes, const Tensor & first, int at_both)
        : nodes(nodes), rows(*first.src[ROWS]), n_token(first.ne[2]), ending(at_both) {
        ending.positions.push_back(at_both);
    }

    Ending from(const Tensor & addend) {
        const Tensor * down = &addend;
        if (nodes.is(addend, "MUL")) {
            add(addend, "MUL", 2, 0);
            add_token_gate(*addend.src[1]);
            down = addend.src[0];
        }
        expect(nodes.is(*down, "MUL_MAT"), UNKNOWN_FORM);
        const Tensor & hidden = *down->src[1];
        if (const std::optional<matmul::Glu> glu = split_glu_of(nodes, hidden)) {
            add(hidden);
            add_stage(of_input(*hidden.src[0])).epilogue.glu = *glu;
            add_stage(of_input(*hidden.src[1]));
        } else {
            add_stage(of_input(*add(*add(hidden, "SQR", 1, 0).src[0], "RELU", 1, 1).src[0]));
        }
        add_stage(*down);
        return std::move(ending);
    }

  private:
    const Tensor & add(const Tensor & node) {
        const int position = nodes.position_of(node, ending.last);
        expect(position >= 0 && is_dense(node, {node.ne[0], n_token, 1, 1}), UNKNOWN_FORM);
        ending.positions.push_back(position);
        return node;
    }

    const Tensor & add(const Tensor & node, std::string_view op, int n_source, int n_param) {
        expect(nodes.is(node, op) && has_only(node, n_source, n_param), UNKNOWN_FORM);
        return add(node);
    }

    const Tensor & of_input(const Tensor & product) const {
        const Tensor * const x = nodes.is(product, "MUL_MAT") ? product.src[1] : nullptr;
        expect(x && &nodes.base(*x) == &nodes.base(rows) && rows.ne[1] == 1 && x->ne[0] == rows.ne[0] &&
                   is_reshape_of(*x, rows) && is_reshape_of(rows, *x) && is_aligned(x->data, 16),
               UNKNOWN_FORM);
        return product;
    }

    matmul::Problem & add_stage(const Tensor & product) {
        add(product, "MUL_MAT", 2, PARAMETERS);
        expect(tokens_of_product(nodes, product) && has_constant_weights(nodes, product) && !why_not_skinny(product),
               UNKNOWN_FORM);
        ending.products.push_back(&product);
        ending.constants.push_back(product.src[0]);
        return ending.shared.stages.emplace_back(bare_product(product));
    }

    void add_token_gate(const Tensor & sigmoid) {
        const Tensor & product = add(of_input(*add(sigmoid, "SIGMOID", 1, 1).src[0]), "MUL_MAT", 2, 1);
        const Tensor & weights = *product.src[0];
        expect(has_constant_weights(nodes, product) && !weights.extra && is_dense(weights, {rows.ne[0], 1, 1, 1}) &&
                   is_aligned(weights.data, 16),
               UNKNOWN_FORM);
        ending.shared.token_gate = floats(weights);
        ending.constants.push_back(&weights);
    }

    const Nodes & nodes;
    const Tensor & rows;
    const int64_t n_token;
    Ending ending;
};

std::optional<Ending> with_shared(const Nodes & nodes, const Tensor & first, int at_sum) {
    const Tensor & sum = nodes[at_sum];
    for (const int own : {0, 1}) {
        const Tensor * const both = nodes.reader(at_sum, "ADD", own);
        const Tensor * const other = both ? both->src[1 - own] : nullptr;
        if (both && both->src[own] == &sum && has_only(*both, 2, 0) && is_dense(*both, sizes_of(sum)) &&
            sizes_of(*other) == sizes_of(sum) && is_aligned(both->data, 16) &&
            (nodes.is(*other, "MUL") || nodes.is(*other, "MUL_MAT"))) {
            return attempt([&] { return SharedWalk(nodes, first, nodes.position_of(*both, at_sum)).from(*other); });
        }
    }
    return std::nullopt;
}

void add_ways(std::vector<Ending> & ways, const Nodes & nodes, Ending ending, NodeAfter::Role first) {
    const int before = ending.last;
    for (ending.after = sums_after(nodes, before, first); !ending.after.empty(); ending.after.pop_back()) {
        ending.last = ending.after.back().position;
        ways.push_back(ending);
    }
    ending.last = before;
    ways.push_back(std::move(ending));
}

} // namespace

std::vector<Ending> endings_after(const Nodes & nodes, const Tensor & first, int at_sum) {
    std::vector<Ending> ways;
    if (std::optional<Ending> shared = with_shared(nodes, first, at_sum)) {
        add_ways(ways, nodes, std::move(*shared), NodeAfter::FACTOR);
    }
    add_ways(ways, nodes, Ending(at_sum), NodeAfter::RESIDUAL);
    return ways;
}

void claim_ending(Claim & claim, const Nodes & nodes, const Ending & ending, Span phases) {
    const Tensor & out = nodes[ending.last];
    claim.add_nodes(ending.positions, ending.last);
    for (const Tensor * constant : ending.constants) {
        claim.reads(nodes.range(*constant), {claim.span().first, ending.last}, phases);
    }
    int in_place = -1;
    for (const NodeAfter & node : ending.after) {
        claim.add_nodes({node.position}, ending.last);
        if (node.operand) {
            const int access = claim.reads(nodes.range(*node.operand), {node.position, ending.last}, phases);
            in_place = out.data == node.operand->data ? access : in_place;
        }
    }
    claim.writes(nodes.range(out), {ending.last, ending.last}, {phases.last, phases.last}, in_place);
}

void fold(matmul::Epilogue & epilogue, const Nodes & nodes, const Ending & ending) {
    for (const NodeAfter & node : ending.after) {
        patterns::fold(epilogue, nodes, node);
    }
    epilogue.out = floats(nodes[ending.last]);
}

SharedExpert ready_shared(const Survey & survey, const Ending & ending) {
    SharedExpert shared = ending.shared;
    for (size_t i = 0; i < shared.stages.size(); ++i) {
        survey.target.prove_layout(*ending.products[i]->src[0]);
        add_codebook(survey, shared.stages[i].weights);
    }
    return shared;
}

std::string describe(const SharedExpert & shared) {
    const matmul::Weights &up = shared.stages[0].weights, &down = shared.stages.back().weights;
    return format("; with a shared expert of %d x %d %s and %s%s", up.n_row, up.n_column, up.format().name,
                  down.format().name, shared.token_gate ? ", which has a gate for each token" : "");
}

} // namespace ssd::moe
