#include "ops/linear/proofs.h"

#include "graph/samples/products.h"
#include "matmul/kernels.h"

namespace ssd::skinny {

using namespace matmul;
using namespace samples;

void prove(graph::Target & target, const Problem & like, const Plan & chosen) {
    constexpr int SAMPLE_ROWS = split_k::TILE_ROWS + 9, SAMPLE_COLUMNS = 4 * STEP;
    const Activations & real = like.activations;
    const Epilogue & e = like.epilogue;
    const char * const path = path_name(chosen.path);
    const auto * const tiled = std::get_if<split_k::Layout>(&chosen.layout);
    const auto check = [&](Rig & rig) {
        const SampleMatrix weights =
            sample_matrix(rig, like.weights, SAMPLE_ROWS, sample_columns(SAMPLE_COLUMNS, real.n_column));
        const SampleTokens tokens = sample_tokens(rig, real, real.n_token, weights);
        std::vector<float> exact = times(tokens.values, weights.values, SAMPLE_ROWS).first(real.n_token);
        const Problem p = sample_product(rig, like, weights, SAMPLE_ROWS, tokens.activations, exact);
        Card card = target.card();
        card.n_processor = tiled ? card.n_processor : 1; // so that a matvec's block has several stages
        const Plan small = plan(p, Regime::GENERATION, path, card);
        const graph::Resources r = rig.resources(small.scratch_bytes);
        multiply(p, small, false, {r.scratch, r.ticket, r.ordinal, r.stream});
        rig.compare(p.epilogue.out, exact);
    };
    const int is_grouped = real.prologue == Prologue::NORM && real.norm_length < real.n_column;
    const int epilogue = graph::bits_of(e.scales, e.residual, e.factor != 1, e.second_residual);
    const int tiles = tiled ? tiled->token_tiles : 0;
    target.prove({"skinny", path, like.weights.format().name, {tiles, int(real.prologue), is_grouped, epilogue}},
                 check);
}

} // namespace ssd::skinny
