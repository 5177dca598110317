#include "ops/linear/proofs.h"

#include "graph/samples/products.h"
#include "matmul/kernels.h"

namespace ssd::skinny {

using namespace matmul;
using namespace samples;

namespace {

// More than a tile. A tensor map needs a multiple of four.
int sample_rows(const Plan & like) {
    const auto * const l = std::get_if<batch::Layout>(&like.layout);
    return l ? l->n_team * batch::TEAM_ROWS + (l->has_map ? 12 : 9) : split_k::TILE_ROWS + 9;
}

// Up's rows are the gate's, from a later one on.
Problem sample_pair(Rig & rig, const Problem & like, const SampleMatrix & weights, int n_all,
                    const SampleTokens & tokens, std::vector<float> & exact) {
    constexpr int UP_ROW = 8; // so that it is aligned
    const int n_token = like.activations.n_token, n_row = n_all - UP_ROW;
    const std::vector<float> up = times(tokens.values, weights.values, n_row, UP_ROW).first(n_token);
    const Glu glu = sample_glu(like.epilogue.glu);
    exact = times(tokens.values, weights.values, n_row).first(n_token);
    std::transform(exact.begin(), exact.end(), up.begin(), exact.begin(),
                   [&](float gate, float other) { return gated(glu, gate, other); });
    Problem p = sample_product(rig, like, weights, n_row, tokens.activations, exact);
    p.epilogue.glu = glu;
    p.up_weights = weights.data + UP_ROW * weights.row_bytes;
    return p;
}

few::Cut sample_cut(const few::Layout & like) { return {lesser(like.n_split, 2), like.uses_scratch}; }

// With so few SMs that a block has several stages.
std::vector<Plan> sample_plans(const std::vector<Problem> & problems, const Plan & like, Card card) {
    if (const auto * cut = std::get_if<batch::Layout>(&like.layout); cut && problems.size() <= MOST_PARTS) {
        card.n_processor = 3 * int(problems.size());
        return plans_of(batch::lay_out(problems, *cut, card), problems[0].n_token(), card);
    }
    const auto * const layout = std::get_if<few::Layout>(&like.layout);
    if (like.path != Path::SPLIT_K) {
        card.n_processor = (2 * int(problems.size()) - 1) * (layout ? sample_cut(*layout).n_split : 1);
    }
    return layout && problems.size() <= MOST_PARTS
               ? plans_of(few::lay_out(problems, sample_cut(*layout), card), problems[0].n_token(), card)
               : plan_together(problems, like.path, card);
}

int tiling_of(const Plan & plan) {
    if (const auto * l = std::get_if<few::Layout>(&plan.layout)) {
        return l->slot_shift << 2 | graph::bits_of(l->n_split > 1, l->uses_scratch);
    }
    if (const auto * l = std::get_if<batch::Layout>(&plan.layout)) {
        return (l->width + l->n_team) << 2 | graph::bits_of(l->finishes, l->has_map);
    }
    const auto * const l = std::get_if<split_k::Layout>(&plan.layout);
    return l ? l->token_tiles : 0;
}

} // namespace

void prove(graph::Target & target, const std::vector<Problem> & like, const std::vector<Plan> & chosen) {
    const Activations & real = like[0].activations;
    const Path path = chosen[0].path;
    const int n_column = sample_columns(path == Path::BATCH                                            ? 4 * batch::STEP
                                        : path == Path::FEW && like[0].weights.format().is_quantized() ? 5 * few::PANEL
                                                                                                       : 4 * STEP,
                                        real.n_column);
    const int n_row = sample_rows(chosen[0]);
    const auto check = [&](Rig & rig) {
        std::vector<Problem> problems;
        std::vector<std::vector<float>> exact;
        std::optional<SampleTokens> tokens;
        for (const Problem & each : like) {
            const SampleMatrix weights = sample_matrix(rig, each.weights, n_row, n_column);
            tokens = tokens ? tokens : sample_tokens(rig, real, real.n_token, weights);
            exact.push_back(times(tokens->values, weights.values, n_row).first(real.n_token));
            problems.push_back(each.is_paired()
                                   ? sample_pair(rig, each, weights, n_row, *tokens, exact.back())
                                   : sample_product(rig, each, weights, n_row, tokens->activations, exact.back()));
        }
        const std::vector<Plan> small = sample_plans(problems, chosen[0], target.card());
        const graph::Resources r = rig.resources(small.back().scratch_bytes);
        multiply(problems, small, {r.scratch, r.ticket, r.ordinal, r.stream});
        for (size_t i = 0; i < problems.size(); ++i) {
            rig.compare(problems[i].epilogue.out, exact[i]);
        }
    };
    const int form =
        graph::bits_of(like[0].is_paired(), real.prologue == Prologue::NORM && real.norm_length < real.n_column);
    target.prove({"skinny",
                  path_name(path),
                  like[0].weights.format().name,
                  {tiling_of(chosen[0]), int(real.prologue), form, form_of(like)}},
                 check);
}

} // namespace ssd::skinny
