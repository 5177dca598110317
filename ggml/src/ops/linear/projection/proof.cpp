#include "ops/linear/proofs.h"

#include "graph/samples/products.h"
#include "matmul/kernels.h"

namespace ssd::projection {
namespace {

using namespace graph;
using namespace matmul;
using namespace gemm;
using namespace samples;

// On two clusters, three tiles of rows and of these columns take two waves, and the clusters share the last tile.
// Four blocks on mma.sync share the last two of their six.
constexpr int SAMPLE_SMS = 2 * CLUSTER, SHARED_ROWS = 3 * TILE_ROWS - 16, SHARED_COLUMNS = 3072;
constexpr int TYPE_COLUMNS = 512, SHORT_COLUMNS = 256, PAIRED_COLUMNS = 2048;
constexpr int SPARE_TOKENS = 6; // of a tile

void run(Rig & rig, const Problem & p, Path path, Card card) {
    card.n_processor = SAMPLE_SMS;
    const Plan small = plan(p, Regime::PROMPT, path_name(path), card);
    const Resources r = rig.resources(small.scratch_bytes);
    require(can_multiply(p, small, r.ordinal), "cuBLASLt has no kernel for its self-check");
    multiply(p, small, false, {r.scratch, r.ticket, r.ordinal, r.stream});
}

// Each has one tile, which its two clusters share.
void prove_side_by_side(Target & target, const Problem & like) {
    target.prove({"projection", "side by side", "", {}}, [&](Rig & rig) {
        const int n_token = TILE_TOKENS - SPARE_TOKENS, n_row = TILE_ROWS;
        Card card = target.card();
        card.n_processor = 2 * SAMPLE_SMS;
        const SampleMatrix weights = sample_matrix(rig, like.weights, n_row, PAIRED_COLUMNS);
        const SampleTokens tokens = sample_tokens(rig, {}, n_token, weights);
        const std::vector<float> product = times(tokens.values, weights.values, n_row).first(n_token);
        std::vector<float> exact[] = {product, product};
        const std::vector<Problem> two{sample_product(rig, like, weights, n_row, tokens.activations, exact[0]),
                                       sample_product(rig, like, weights, n_row, tokens.activations, exact[1])};
        const Plan alone = plan(two[0], Regime::PROMPT, "wgmma", card);
        const std::vector<Plan> plans = plan_side_by_side(two, {alone, alone});
        require(plans[1].joins, "its self-check would not run side by side");
        const Resources r = rig.resources(alone.scratch_bytes);
        for (const int i : {0, 1}) {
            multiply(two[i], plans[i], i > 0, {r.scratch, r.ticket, r.ordinal, r.stream});
        }
        for (const int i : {0, 1}) {
            rig.compare(two[i].epilogue.out, exact[i]);
        }
    });
}

} // namespace

// A path's main loop is proved for each type, its sharing of a tile once, and its prologue and epilogue for each form.
void prove(Target & target, const Problem & problem, const Plan & plan) {
    const Activations & real = problem.activations;
    const Weights & like = problem.weights;
    const bool is_fp8 = plan.encoding == Encoding::FP8_ROWS, shares_tiles = reads_raw_weights(plan.path);
    const int tile_tokens =
        shares_tiles
            ? tile(plan.path, like.n_row, real.n_column, real.n_token, std::get<Layout>(plan.layout).n_own).tokens
            : TILE_TOKENS;
    const auto check = [&](Rig & rig, const Activations & form, int most_rows, int n_column, int n_token) {
        const int n_row = lesser(most_rows, round_up(like.n_row, TILE_ROWS) - like.n_row % 16);
        const SampleMatrix weights = sample_matrix(rig, like, n_row, sample_columns(n_column, real.n_column));
        const SampleTokens tokens = sample_tokens(rig, form, n_token, weights);
        std::vector<float> exact = times(tokens.values, weights.values, n_row).first(n_token);
        const Problem p = sample_product(rig, problem, weights, n_row, tokens.activations, exact);
        run(rig, p, plan.path, target.card());
        if (is_fp8 && (like.type != WeightType::F8_E4M3 || form.prologue != Prologue::NONE)) {
            rig.tolerance = 5e-3; // each operand that is rounded to FP8 adds 7e-4
        }
        rig.compare(p.epilogue.out, exact);
    };
    const char * const path = path_name(plan.path);
    target.prove({"projection", path, like.format().name, {tile_tokens}},
                 [&](Rig & rig) { check(rig, {}, TILE_ROWS * 2, TYPE_COLUMNS, tile_tokens - SPARE_TOKENS); });
    if (shares_tiles && real.n_column > TYPE_COLUMNS) {
        target.prove({"projection", path, "", {-1, tile_tokens}},
                     [&](Rig & rig) { check(rig, {}, SHARED_ROWS, SHARED_COLUMNS, tile_tokens - SPARE_TOKENS); });
    }
    const int is_grouped = real.prologue == Prologue::NORM && real.norm_length < real.n_column;
    const int epilogue = bits_of(problem.epilogue.biases, problem.epilogue.residual);
    target.prove({"projection", path, "", {int(plan.encoding), int(real.prologue), is_grouped, epilogue}},
                 [&](Rig & rig) { check(rig, real, TILE_ROWS, SHORT_COLUMNS, 2 * STRIPS + 1); });
    if (plan.joins) {
        prove_side_by_side(target, problem);
    }
}

void prove_handover(Target & target, const Problem & like) {
    target.prove({"projection", "hand-over", "", {}}, [&](Rig & rig) {
        const int n_token = WIDE_TOKENS - SPARE_TOKENS, n_hidden = TILE_ROWS, n_row = STEP;
        const SampleMatrix up =
            sample_matrix(rig, like.weights, n_hidden, sample_columns(SHORT_COLUMNS, like.weights.n_column));
        const SampleMatrix down = sample_matrix(rig, like.weights, n_row, n_hidden);
        const SampleTokens tokens = sample_tokens(rig, {}, n_token, up);
        Periodic hidden = times(tokens.values, up.values, n_hidden);
        std::vector<float> unwritten = hidden.first(n_token);
        std::transform(hidden.values.begin(), hidden.values.end(), hidden.values.begin(), squared_relu);
        std::vector<float> exact = times(hidden, down.values, n_row).first(n_token);

        Problem giver = sample_product(rig, like, up, n_hidden, tokens.activations, unwritten);
        giver.epilogue.output = Output::SQUARED_RELU;
        Activations between{giver.epilogue.raw, n_hidden, n_token, n_hidden, Prologue::SQUARED_RELU};
        between.is_handed_over = true;
        const Problem taker = sample_product(rig, like, down, n_row, between, exact);
        run(rig, giver, Path::WGMMA, target.card());
        run(rig, taker, Path::WGMMA, target.card());
        rig.compare(taker.epilogue.out, exact);
    });
}

} // namespace ssd::projection
