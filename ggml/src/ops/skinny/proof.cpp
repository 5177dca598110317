#include "ops/skinny/proof.h"

#include "ops/projection/sample.h"
#include "ops/skinny/kernels.h"

namespace ssd::skinny {
namespace {

using namespace graph;
using namespace projection;

constexpr int SAMPLE_ROWS = BAND_ROWS + 9, SAMPLE_COLUMNS = 4 * STEP;

// `run` gets the sample's activations and its product.
template <class Run>
void prove_path(Target & target, const char * path, int tiles, const Activations & real, const Product & like,
                Run run) {
    const auto check = [&](Rig & rig) {
        const SampleMatrix weights =
            rig.matrix(int(like.type), SAMPLE_ROWS, sample_columns(SAMPLE_COLUMNS, real.n_column), like.weights,
                       like.n_row * like.row_bytes);
        const SampleTokens tokens = sample_tokens(rig, real, real.n_token, weights);
        std::vector<float> exact = times(tokens.values, weights.values, SAMPLE_ROWS).first(real.n_token);
        Product p{sample_product(rig, like, weights, SAMPLE_ROWS, exact), like.factor};
        std::transform(exact.begin(), exact.end(), exact.begin(), [&](float value) { return p.factor * value; });
        p.second_residual = like.second_residual ? sample_residual(rig, exact) : nullptr;
        run(rig, tokens.activations, p);
        rig.compare(p.out, exact);
    };
    const int is_grouped = real.function == Activations::NORM && real.norm_length < real.n_column;
    const int epilogue = bits_of(like.scale, like.residual, like.factor != 1, like.second_residual);
    target.prove({"skinny", path, weight_format(int(like.type))->name, {tiles, real.function, is_grouped, epilogue}},
                 check);
}

} // namespace

void prove(Target & target, const Activations & real, const Product & like, const Plan & plan) {
    prove_path(target, Plan::PATH, plan.token_tiles, real, like,
               [&](Rig & rig, const Activations & a, const Product & p) {
                   const Plan small = skinny::plan(a, p, 0, target.card());
                   const Resources r = rig.resources(small.scratch_bytes);
                   cuda::encode_skinny(a, small, {}, r.scratch, r.ordinal, r.stream);
                   cuda::multiply_skinny(a, p, {}, small, r.scratch, r.ordinal, r.stream);
                   cuda::finish_skinny(p, {}, small, r.scratch, r.ordinal, r.stream);
               });
}

void prove(Target & target, const Activations & real, const Product & like, const MatvecPlan &) {
    prove_path(target, MatvecPlan::PATH, 0, real, like, [&](Rig & rig, const Activations & a, const Product & p) {
        Card card = target.card();
        card.n_processor = 1; // so that a block has several stages
        const Resources r = rig.resources(0);
        cuda::multiply_vectors(a, p, {}, plan_matvec(a.n_column, p, 1, 1, 1, card).value(), {}, r.ordinal, r.stream);
    });
}

} // namespace ssd::skinny
