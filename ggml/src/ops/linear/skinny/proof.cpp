#include "ops/linear/proofs.h"

#include "graph/samples/products.h"
#include "matmul/kernels.h"

namespace ssd::skinny {

using namespace matmul;
using namespace samples;

void prove(graph::Target & target, const std::vector<Problem> & like, const std::vector<Plan> & chosen) {
    constexpr int SAMPLE_ROWS = split_k::TILE_ROWS + 9, SAMPLE_COLUMNS = 4 * STEP;
    const Activations & real = like[0].activations;
    const Path path = chosen[0].path;
    const auto * const tiled = std::get_if<split_k::Layout>(&chosen[0].layout);
    const auto check = [&](Rig & rig) {
        std::vector<Problem> problems;
        std::vector<std::vector<float>> exact;
        std::optional<SampleTokens> tokens;
        for (const Problem & each : like) {
            const SampleMatrix weights =
                sample_matrix(rig, each.weights, SAMPLE_ROWS, sample_columns(SAMPLE_COLUMNS, real.n_column));
            tokens = tokens ? tokens : sample_tokens(rig, real, real.n_token, weights);
            exact.push_back(times(tokens->values, weights.values, SAMPLE_ROWS).first(real.n_token));
            problems.push_back(sample_product(rig, each, weights, SAMPLE_ROWS, tokens->activations, exact.back()));
        }
        Card card = target.card();
        card.n_processor = tiled ? card.n_processor : 2 * int(like.size()) - 1; // so that a matvec has several stages
        const std::vector<Plan> small = plan_together(problems, path, card);
        const graph::Resources r = rig.resources(small.back().scratch_bytes);
        multiply(problems, small, {r.scratch, r.ticket, r.ordinal, r.stream});
        for (size_t i = 0; i < problems.size(); ++i) {
            rig.compare(problems[i].epilogue.out, exact[i]);
        }
    };
    const int is_grouped = real.prologue == Prologue::NORM && real.norm_length < real.n_column;
    const int tiles = tiled ? tiled->token_tiles : 0;
    target.prove({"skinny",
                  path_name(path),
                  like[0].weights.format().name,
                  {tiles, int(real.prologue), is_grouped, form_of(like)}},
                 check);
}

} // namespace ssd::skinny
