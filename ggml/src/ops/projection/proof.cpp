#include "ops/projection/proof.h"

#include "ops/projection/kernels.h"
#include "ops/projection/sample.h"

namespace ssd::projection {
namespace {

using namespace graph;

// On two clusters, three tiles of rows and of these columns take two waves, and the clusters share the last tile.
constexpr int SAMPLE_SMS = 2 * CLUSTER, SAMPLE_ROWS = 3 * TILE_ROWS - 16, LONG_COLUMNS = 3072, SHORT_COLUMNS = 256;
constexpr int SPARE_TOKENS = 6; // of a tile

Plan sample_plan(const Activations & a, const Product & p, Path path, Card card) {
    card.n_processor = SAMPLE_SMS;
    return plan(a, p, path_name(path), card);
}

void run(Rig & rig, const Activations & a, const Product & p, const Plan & plan) {
    const Resources r = rig.resources(plan.scratch_bytes);
    require(cuda::can_project(a, p, plan, r.ordinal), "cuBLASLt has no kernel for its self-check");
    cuda::project(a, false, p, plan, r.scratch, r.ticket, r.ordinal, r.stream);
}

} // namespace

// A path's main loop is proved for each type, and its prologue and epilogue for each form.
void prove(Target & target, const Activations & real, const Product & like, const Plan & plan) {
    const bool is_fp8 = plan.encoding == Encoding::FP8_ROWS, is_wgmma = plan.path == Path::WGMMA;
    const int tile_tokens =
        is_wgmma ? tile(like.n_row, real.n_column, real.n_token, plan.n_processor).tokens : TILE_TOKENS;
    const auto check = [&](Rig & rig, const Activations & form, int n_column, int n_token) {
        const int n_row = lesser(SAMPLE_ROWS, round_up(like.n_row, TILE_ROWS) - like.n_row % 16);
        const SampleMatrix weights = rig.matrix(int(like.type), n_row, sample_columns(n_column, real.n_column),
                                                like.weights, like.n_row * like.row_bytes);
        const SampleTokens tokens = sample_tokens(rig, form, n_token, weights);
        std::vector<float> exact = times(tokens.values, weights.values, n_row).first(n_token);
        const Product p = sample_product(rig, like, weights, n_row, exact);
        run(rig, tokens.activations, p, sample_plan(tokens.activations, p, plan.path, target.card()));
        if (is_fp8 && (like.type != WeightType::F8_E4M3 || form.function != Activations::PLAIN)) {
            rig.tolerance = 5e-3; // each operand that is rounded to FP8 adds 7e-4
        }
        rig.compare(p.out, exact);
    };
    const char * const path = path_name(plan.path);
    target.prove({"projection", path, weight_format(int(like.type))->name, {tile_tokens}}, [&](Rig & rig) {
        const bool is_long = is_wgmma && real.n_column > 2 * SHORT_COLUMNS;
        check(rig, {}, is_long ? LONG_COLUMNS : SHORT_COLUMNS, tile_tokens - SPARE_TOKENS);
    });
    const int is_grouped = real.function == Activations::NORM && real.norm_length < real.n_column;
    target.prove({"projection", path, "", {int(plan.encoding), real.function, is_grouped, like.residual != nullptr}},
                 [&](Rig & rig) { check(rig, real, SHORT_COLUMNS, 2 * STRIPS + 1); });
}

void prove_handover(Target & target, const Product & like, int real_columns) {
    target.prove({"projection", "hand-over", "", {}}, [&](Rig & rig) {
        const int n_token = WIDE_TOKENS - SPARE_TOKENS, n_hidden = TILE_ROWS, n_row = STEP;
        const auto matrix = [&](int rows, int columns) {
            return rig.matrix(int(like.type), rows, columns, like.weights, like.n_row * like.row_bytes);
        };
        const SampleMatrix up = matrix(n_hidden, sample_columns(SHORT_COLUMNS, real_columns)),
                           down = matrix(n_row, n_hidden);
        const SampleTokens tokens = sample_tokens(rig, {}, n_token, up);
        Periodic hidden = times(tokens.values, up.values, n_hidden);
        std::vector<float> unwritten = hidden.first(n_token);
        std::transform(hidden.values.begin(), hidden.values.end(), hidden.values.begin(), squared_relu);
        std::vector<float> exact = times(hidden, down.values, n_row).first(n_token);

        const Product giver = sample_product(rig, like, up, n_hidden, unwritten);
        const Product taker = sample_product(rig, like, down, n_row, exact);
        const Activations between{giver.raw, n_hidden, n_token, n_hidden, Activations::SQUARED_RELU, nullptr, 0, 0, 0};
        Plan giving = sample_plan(tokens.activations, giver, Path::WGMMA, target.card());
        Plan taking = sample_plan(between, taker, Path::WGMMA, target.card());
        giving.gives_operands = taking.takes_operands = true;
        run(rig, tokens.activations, giver, giving);
        run(rig, between, taker, taking);
        rig.compare(taker.out, exact);
    });
}

} // namespace ssd::projection
